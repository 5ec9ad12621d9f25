"""Other shapes and layers, to show whether the tuning carries over. Do not tune on these."""

import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from case import Case, Kind, gradient, indices, mask, normal, op, variable
from families import convolution, product, same, sampled
from keras import layers, optimizers
from models import Network, application

raw = tf.raw_ops
WORDS = 6100
MATRIX, TALL, IMAGES = (9500, 2600), (90000, 650), (110, 54, 54, 76)


def highway(x: Any) -> Any:
    x = layers.Dense(280, "selu")(x)
    for _ in range(3):
        gate = layers.Dense(280, "sigmoid")(x)
        x = gate * layers.Dense(280, "elu")(x) + (1 - gate) * x
    return layers.Dropout(0.3)(x)


def branched(x: Any) -> Any:
    x = layers.Conv2D(36, 5, strides=2, padding="same", activation="relu")(x)
    for filters in 28, 52:
        branches = [layers.Conv2D(filters, window, padding="same")(x) for window in (1, 3, 5)]
        x = layers.ReLU()(layers.BatchNormalization()(layers.Concatenate()(branches)))
        x = layers.MaxPooling2D(3, 2)(x)
    return layers.GlobalAveragePooling2D()(x)


def crossed(words: Any) -> Any:
    x = layers.Embedding(WORDS, 160)(words)
    memory, x = x[:, :60], x[:, 60:]
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, 20)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, 20, dropout=0.1)(x, memory))
        x = layers.LayerNormalization()(x + layers.Dense(160)(layers.Dense(400, "relu")(x)))
    return layers.GlobalMaxPooling1D()(x)


def recurrent(x: Any) -> Any:
    x = layers.Bidirectional(layers.LSTM(76, return_sequences=True), merge_mode="sum")(x)
    return layers.GRU(112, dropout=0.1)(x)


def autoencoder(x: Any) -> Any:
    for filters in 44, 68:
        x = layers.Conv1D(filters, 6, strides=2, padding="same", activation="silu")(x)
    for filters in 44, 18:
        x = layers.Conv1DTranspose(filters, 6, strides=2, padding="same", activation="silu")(x)
    return layers.Flatten()(layers.AveragePooling1D(20)(x))


def models() -> Iterator[Case]:
    mlp = Network("highway MLP", highway, (210,), classes=15, optimizer=optimizers.AdamW)
    cnn = Network("branched CNN", branched, (52, 52, 3), classes=30, optimizer=optimizers.RMSprop)
    decoder = Network("transformer with cross-attention", crossed, (104,), WORDS, 40)
    stacked = Network("bidirectional LSTM and GRU", recurrent, (38, 26), optimizer=optimizers.Adagrad)
    yield from mlp.steps(450, 1400)
    yield from cnn.steps(20, 36)
    yield from decoder.steps(18, 26)
    yield from stacked.steps(44, 110)
    yield from Network("1-D autoencoder", autoencoder, (600, 12), optimizer=optimizers.SGD).steps(36, 90)
    yield application(keras.applications.ResNet101, 144).inference(2)
    yield application(keras.applications.MobileNetV3Small, 208).inference(10)
    yield mlp.training(10, Kind.SHORT)
    yield from (network.inference(1, Kind.SHORT) for network in (mlp, cnn, stacked))


def elementwise() -> Iterator[Case]:
    row, x = functools.partial(op, "elementwise"), normal(*MATRIX)
    yield row("minimum 9500×2600", tf.minimum, x, x)
    yield row("subtract a column", tf.subtract, x, normal(MATRIX[0], 1))
    functions = tf.nn.leaky_relu, tf.nn.relu6, tf.cosh, tf.math.erfc, tf.math.ceil, tf.square
    yield from (row(f.__name__, f, x) for f in functions)
    yield row("sigmoid gradient", lambda y, g: raw.SigmoidGrad(y=y, dy=g), x, x)
    yield row("select rows", tf.where, mask(MATRIX[0], 1), x, x)
    yield row("softplus, float64, 2300×1900", tf.nn.softplus, normal(2300, 1900, dtype=tf.float64))
    yield row("add to each image 110×54×54×76", tf.add, normal(*IMAGES), normal(*IMAGES[1:]))


def reductions() -> Iterator[Case]:
    row, x = functools.partial(op, "reduction"), normal(*TALL)
    yield row("min of all 90000×650", tf.reduce_min, x)
    yield row("sum of rows of 650", lambda x: tf.reduce_sum(x, 1), x)
    yield row("max of columns", lambda x: tf.reduce_max(x, 0), x)
    yield row("argmax of columns 8000×2200", tf.argmax, normal(8000, 2200))
    yield row("mean of the middle 1500×90×420", lambda x: tf.reduce_mean(x, 1), normal(1500, 90, 420))
    yield row("max of rows of 6", lambda x: tf.reduce_max(x, 1), normal(4500000, 6))
    row = functools.partial(op, "scan, top-k")
    yield row("cumsum of rows 14000×350", lambda x: tf.cumsum(x, 1), normal(14000, 350))
    yield row("top 20 of rows 2000×4400", lambda x: tf.math.top_k(x, 20).values, normal(2000, 4400))
    row, sparse = functools.partial(op, "softmax, losses"), raw.SparseSoftmaxCrossEntropyWithLogits
    yield row("softmax 48000×310", tf.nn.softmax, normal(48000, 310))
    logits, labels = normal(30000, 210), indices(210, 30000)
    yield row("sparse cross-entropy 30000×210", lambda x, y: sparse(features=x, labels=y), logits, labels)


def products_and_windows() -> Iterator[Case]:
    yield product(1300, 1900, 1600)
    yield product(4400, 380, 540, form="aB")
    yield product(270, 5800, 700, form="Ab")
    yield product(3, 5400, 7700)
    yield product(700, 90, 90, 72)
    yield product(820, 640, 1000, dtype=tf.float64)
    yield from convolution(10, 38, 104, 3, 1, 72)
    yield from convolution(26, 46, 36, 5, 2, 60)
    yield from convolution(22, 26, 300, 1, 1, 210)
    row, dilated = functools.partial(op, "convolution"), same(tf.nn.conv2d, 1, dilations=4)
    yield row(
        "3×1 on 24×26×26×136 to 152", same(tf.nn.conv2d, 1), normal(24, 26, 26, 136), normal(3, 1, 136, 152)
    )
    volume, taps = normal(4, 12, 40, 40, 28), normal(3, 3, 3, 28, 52)
    yield row("3-D, 3×3×3/1×2×2 on 4×12×40×40×28 to 52", same(tf.nn.conv3d, [1, 1, 2, 2, 1]), volume, taps)
    yield row("3×3 dilated by 4 on 7×49×49×88", dilated, normal(7, 49, 49, 88), normal(3, 3, 88, 88))
    yield from convolution(48, 58, 168, 5, 2)
    pool, image = same(tf.nn.max_pool2d, 3, ksize=3), normal(130, 66, 66, 60)
    yield op("pooling", "max 3×3/3 on 130×66×66×60", pool, image)
    yield op("pooling", "max 3×3/3, gradient", gradient(pool), image, normal(130, 22, 22, 60))


def movements() -> Iterator[Case]:
    def subtract(weights: Any, rows: Any, values: Any) -> None:
        raw.ResourceScatterSub(resource=weights.handle, indices=rows, updates=values)

    row, images = functools.partial(op, "slicing, joining"), normal(*IMAGES)
    yield row("reverse the axes 310×150×420", tf.transpose, normal(310, 150, 420))
    yield row("swap height and width 110×54×54×76", lambda x: tf.transpose(x, [0, 2, 1, 3]), images)
    yield row("flip upside down", lambda x: tf.reverse(x, [1]), images)
    yield row("slice channels", lambda x: x[..., 6:-6], images)
    yield row("concat rows", lambda a, b: tf.concat([a, b], 1), images, images)
    words, table = indices(90000, 600, 260), normal(90000, 150)
    yield op(
        "gather, scatter", "look up 600×260 of 90000×150", tf.gather, table, words, traffic=1200 * 156000
    )
    table, rows, values = variable(normal(55000, 140)), indices(55000, 80000), normal(80000, 140)
    yield op("variable", "scatter subtract 80000 from 55000×140", sampled(subtract), table, rows, values)
    resize = functools.partial(tf.image.resize, size=[90, 120])
    yield op("resize", "bilinear 60×130×170×20 to 90×120", resize, normal(60, 130, 170, 20))
    draw = functools.partial(
        tf.random.stateless_uniform, (1700, 1700), maxval=1000, dtype=tf.int64, alg="philox"
    )
    yield op("random", "uniform, int64, 1700×1700", draw, indices(1000, 2))


def cases() -> Iterator[Case]:
    for rows in models, elementwise, reductions, products_and_windows, movements:
        yield from rows()
