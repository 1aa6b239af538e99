# python -m orchestrator +sweep=nightly
# Every combination of the lists is a trial. Copy this file to my_conf/sweep/, and add --config-dir my_conf.
model: [digits]
batch_size: [1, 32]
calib:
  size: [64, 512]
  algo: [minmax, entropy2, percentile, mse]

# Pinned, so that a machine that loses TensorRT fails rather than passes on its CPU. On a GPU: tensorrt.
backend: onnxruntime

# Engines and scores are reused while their inputs are unchanged, but latency is measured again every night.
latency:
  fresh: true
