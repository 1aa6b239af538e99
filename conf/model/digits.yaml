# The demo: a small residual network trained on 8x8 handwritten digits (orchestrator/demo/train.py).
path: ${demo:digits.onnx}
calib_data: ${demo:digits-calib.npz}
eval_data: ${demo:digits-eval.npz}
