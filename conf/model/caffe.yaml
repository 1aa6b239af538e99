# Faster R-CNN for Caffe, with `data` and `im_info`: model=caffe model.calib_data=images/
# `python benchmarks/models/caffe_nets.py examples` writes the files.
path: examples/faster_rcnn.prototxt
convert.weights: examples/faster_rcnn.caffemodel
calib_data: ???
preprocess: caffe
preprocess.size: [384, 512]
preprocess.resize: letterbox
preprocess.align: top_left
preprocess.inputs.im_info: im_info
decoder._target_: orchestrator.importing.caffe.rcnn.detections
