# An ONNX file on Hugging Face, with its tokenizer: model=hub_onnx model.calib_data=sentences.txt
path: hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx
calib_data: ???
