# The whole image, stretched to the model's size, with values from 0 to 1.
resize: stretch
divisor: 255
