# A timm model by name, with its own preprocessing: model=timm model.calib_data=images/
path: timm:resnet18.a1_in1k
calib_data: ???
