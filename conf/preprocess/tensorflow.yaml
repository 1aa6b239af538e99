# tf.image.resize, then Keras' "tf" mode: channels last, with values from -1 to 1.
interpolation: opencv
divisor: 127.5
mean: 1
layout: nhwc
