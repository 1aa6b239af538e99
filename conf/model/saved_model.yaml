# A TensorFlow SavedModel: model=saved_model
# `python benchmarks/models/tensorflow_nets.py examples` writes the directory.
path: examples/digits
calib_data: ${demo:digits-calib.npz}
eval_data: ${demo:digits-eval.npz}
