"""Write two small TensorFlow models: a frozen graph with Mask R-CNN's three inputs, and a SavedModel.

python benchmarks/models/tensorflow_nets.py OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

IMAGE_SIZE, STRIDE, MAX_DETECTIONS = 128, 16, 20
DEMO_DIRECTORY = Path(__file__).parents[2] / "orchestrator" / "demo"


def make_anchors() -> np.ndarray:
    """Return one square anchor for each feature map cell, in normalized (y1, x1, y2, x2) coordinates."""
    centers = (
        (np.mgrid[: IMAGE_SIZE // STRIDE, : IMAGE_SIZE // STRIDE].reshape(2, -1).T + 0.5)
        * STRIDE
        / IMAGE_SIZE
    )
    return np.hstack([centers - 0.15, centers + 0.15]).astype(np.float32)


def make_mask_rcnn() -> tf.compat.v1.GraphDef:
    """Return an untrained graph with NMS, crop_and_resize and a training placeholder that has a default."""
    normal = np.random.default_rng(0).normal

    def add_conv(
        x: tf.Tensor, channels: int, kernel_size: int = 3, stride: int = 1, gain: float = 1.0
    ) -> tf.Tensor:
        shape = (kernel_size, kernel_size, x.shape[-1], channels)
        weights = normal(0, gain * (2 / np.prod(shape[:3])) ** 0.5, shape).astype(np.float32)
        return tf.nn.bias_add(tf.nn.conv2d(x, weights, stride, "SAME"), normal(0, 0.05, channels).astype("f"))

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [1, IMAGE_SIZE, IMAGE_SIZE, 3], "input_image")
        meta = tf.compat.v1.placeholder(tf.float32, [1, 2], "input_image_meta")
        priors = tf.compat.v1.placeholder(tf.float32, [1, None, 4], "input_anchors")
        x *= tf.compat.v1.placeholder_with_default(1.0, [], "keep_prob")
        for _ in range(4):
            x = tf.nn.relu(add_conv(x, 16, stride=2))
        boxes = tf.clip_by_value(priors[0] + tf.reshape(add_conv(x, 4, 1, gain=0.05), [-1, 4]), 0, 1)
        scores = tf.sigmoid(tf.reshape(add_conv(x, 1, 1), [-1]))
        selected_indices = tf.image.non_max_suppression(boxes, scores, MAX_DETECTIONS, 0.5)
        boxes = tf.gather(boxes, selected_indices)
        crops = tf.nn.relu(
            add_conv(tf.image.crop_and_resize(x, boxes, tf.zeros_like(selected_indices), [7, 7]), 16)
        )
        classes = tf.nn.softmax(tf.reduce_mean(add_conv(crops, 4, 1), [1, 2]))
        tf.identity((boxes * tf.tile(meta, [1, 2]))[None], "detection_boxes")
        tf.identity(tf.gather(scores, selected_indices)[None], "detection_scores")
        tf.identity(tf.cast(tf.argmax(classes, 1), tf.float32)[None], "detection_classes")
        tf.identity(tf.sigmoid(add_conv(crops, 1, 1))[None], "detection_masks")
    return graph.as_graph_def()


def train_digits_model(epochs: int = 30) -> "tf.keras.Model":
    """Return a Keras classifier, trained on the demo's calibration set to match the demo's predictions."""
    import onnxruntime

    session = onnxruntime.InferenceSession(DEMO_DIRECTORY / "digits.onnx")
    input_name = session.get_inputs()[0].name
    images = np.load(DEMO_DIRECTORY / "digits-calib.npz")[input_name].astype(np.float32)
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            tf.keras.Input(images.shape[1:], name="image"),
            layers.Permute((2, 3, 1)),
            layers.Conv2D(16, 3, activation="relu"),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )
    model.compile("adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    if epochs:
        model.fit(images, session.run(None, {input_name: images})[0].argmax(1), epochs=epochs, verbose=0)
    return model


if __name__ == "__main__":
    (output_directory := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    (output_directory / "mask_rcnn.pb").write_bytes(make_mask_rcnn().SerializeToString())
    np.save(output_directory / "anchors.npy", make_anchors())
    train_digits_model().export(str(output_directory / "digits"), verbose=False)
