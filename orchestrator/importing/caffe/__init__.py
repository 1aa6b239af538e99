"""The converter for Caffe's deploy networks. Blobs keep their names, as in TensorRT's Caffe parser."""
