# torchvision's evaluation transform: the short side to 256, then the central 224, for a 224 model.
resize: crop
crop_fraction: 0.875
divisor: 255
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
