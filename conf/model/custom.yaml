# A model given on the command line: model=custom model.path=net.onnx model.calib_data=images/
path: ???
