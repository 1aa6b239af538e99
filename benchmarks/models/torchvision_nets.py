"""Export torchvision's Faster R-CNN and Mask R-CNN, untrained, for 256 x 256 images.

python benchmarks/models/torchvision_nets.py OUTPUT_DIRECTORY IMAGE
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from torchvision.models import detection
from torchvision.transforms.functional import to_tensor

IMAGE_SIZE = 256
MODELS = {
    "faster_rcnn": (detection.fasterrcnn_resnet50_fpn, ["boxes", "labels", "scores"]),
    "mask_rcnn": (detection.maskrcnn_resnet50_fpn, ["boxes", "labels", "scores", "masks"]),
}


def main(output_directory: Path, image_path: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    image = to_tensor(Image.open(image_path).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE)))[None]
    for name, (create_model, output_names) in MODELS.items():
        torch.manual_seed(0)
        model = create_model(
            weights=None,
            weights_backbone=None,
            min_size=IMAGE_SIZE,
            max_size=IMAGE_SIZE,
            rpn_post_nms_top_n_test=50,
            box_detections_per_img=10,
        )
        # Without batch normalization statistics, an untrained network's activations grow without bound.
        with torch.no_grad():
            for _ in range(50):
                model.backbone.train()(model.transform.normalize(image[0])[None])
            model.roi_heads.box_predictor.cls_score.weight *= 30  # to get some high scores
        torch.onnx.export(
            model.eval(),
            (image,),
            output_directory / f"{name}.onnx",
            input_names=["images"],
            output_names=output_names,
            dynamic_axes={output_name: {0: "detections"} for output_name in output_names},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
