# Ultralytics' LetterBox: resize with the aspect ratio kept, centered on gray padding, with values from 0 to 1.
resize: letterbox
pad_value: 114
interpolation: opencv
divisor: 255
