# A TensorFlow frozen graph with three inputs: model=frozen_graph model.calib_data=images/
# `python benchmarks/models/tensorflow_nets.py examples` writes the files.
path: examples/mask_rcnn.pb
calib_data: ???
preprocess: tensorflow
preprocess.inputs:
  input_image_meta: size
  input_anchors: examples/anchors.npy
detection:
  layout: tensorflow
  units: pixels
