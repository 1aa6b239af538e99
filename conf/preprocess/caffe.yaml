# Caffe's convention, and Keras' "caffe" mode: BGR from 0 to 255, minus ImageNet's mean.
interpolation: opencv
color: bgr
mean: [103.939, 116.779, 123.68]
