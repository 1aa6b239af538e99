# A transformers model by name, with its own tokenizer: model=transformers model.calib_data=sentences.tsv
path: transformers:distilbert/distilbert-base-uncased-finetuned-sst-2-english
calib_data: ???
