"""Keras networks through tf2onnx: python -m long.keras_networks [--kernels]

It needs tensorflow and tf2onnx. As in exported_networks.py, each file is kept in build/networks.
"""

import sys

import numpy as np

from support.paths import ROOT

FOLDER = ROOT / "build" / "networks"
SIZE = (8, 12, 16)


def unet(layers, x):
    def block(x, width):
        return layers.ReLU()(layers.BatchNormalization()(layers.Conv3D(width, 3, padding="same")(x)))

    top = block(x, 4)
    middle = block(layers.MaxPooling3D()(top), 6)
    low = layers.Conv3D(8, 3, strides=2, padding="same", activation="elu")(middle)
    up = layers.Conv3DTranspose(6, 3, strides=2, padding="same")(layers.SpatialDropout3D(0.1)(low))
    up = layers.UpSampling3D()(block(layers.concatenate([up, middle]), 4))
    return layers.Conv3D(3, 1, activation="softmax")(block(layers.concatenate([up, top]), 4))


def vnet(layers, x):
    def block(x, groups):
        y = layers.GroupNormalization(groups)(layers.Conv3D(x.shape[-1], 3, padding="same")(x))
        return layers.PReLU("glorot_uniform", shared_axes=[1, 2, 3])(layers.add([x, y]))

    top = block(layers.LeakyReLU()(layers.Conv3D(4, 3)(layers.ZeroPadding3D(1)(x))), 2)
    low = block(layers.Conv3D(8, 2, strides=2, activation="selu")(top), -1)
    up = layers.LayerNormalization()(layers.Conv3DTranspose(4, 2, strides=2)(low))
    return layers.Conv3D(1, 1, activation="sigmoid")(layers.Cropping3D(1)(layers.add([up, top])))


def classifier(layers, x):
    x = layers.Conv3D(4, 5, strides=2, padding="same", activation="swish")(x)
    x = layers.MaxPooling3D(3, strides=2, padding="same")(x)
    x = layers.Conv3D(8, 3, dilation_rate=2, padding="same", activation="relu")(x)
    gate = layers.Dense(8, activation="sigmoid")(layers.GlobalMaxPooling3D()(x))
    x = layers.AveragePooling3D(2, padding="same")(layers.multiply([x, layers.Reshape((1, 1, 1, 8))(gate)]))
    return layers.Dense(3, activation="softmax")(layers.GlobalAveragePooling3D()(x))


def scan():
    return np.random.default_rng(0).standard_normal((2, *SIZE, 2), np.float32)


def export(build):
    import keras
    import tensorflow as tf
    import tf2onnx

    for sizes, opset, size in (("open", 13, [None] * 3), ("open", 18, [None] * 3), ("fixed", 15, SIZE)):
        keras.utils.set_random_seed(0)
        model = keras.Model(x := keras.Input((*size, 2)), build(keras.layers, x))
        for weight in (each for each in model.weights if each.ndim == 1):
            weight.assign(np.random.uniform(0.5, 1.5, weight.shape))
        path = FOLDER / f"keras_{build.__name__}-{sizes}{opset}.onnx"
        signature = [tf.TensorSpec(x.shape, name="x")]
        tf2onnx.convert.from_function(tf.function(model), signature, opset=opset, output_path=str(path))
    np.save(FOLDER / f"keras_{build.__name__}.npy", model(scan()).numpy())


def main():
    from exported_networks import all_right

    FOLDER.mkdir(parents=True, exist_ok=True)
    results = []
    for build in (unet, vnet, classifier):
        if not (FOLDER / f"keras_{build.__name__}.npy").exists():
            export(build)
        results.append(all_right(f"keras_{build.__name__}", scan(), "--kernels" in sys.argv))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
