"""Reported bugs in the data of Keras programs, each with its mended twin."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from sklearn import datasets

from benchmarks.reports.catalog import report
from benchmarks.reports.data import (
    digits,
    one_hot,
    regression,
    segments,
    split,
)
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.keras_parts import (
    SPARSE,
    adam,
    callbacks,
    cnn,
    fit,
    mlp,
    segmenter,
    stack,
)


@report("https://github.com/keras-team/keras/issues/6447", "nonfinite")
def one_missing_value(run, fixed):
    """A single value among the training inputs is NaN."""
    data = regression(run.seed)
    if not fixed:
        data.x[700, 3] = np.nan  # fault
    return squared_error(fit(run, mlp(8, 1), "mse", adam(), data), data.val_y)


@report("https://github.com/keras-team/keras/issues/508", "input_scale")
def table_not_standardized(run, fixed):
    """A small table's features go in as they were measured, without scaling."""
    x, y = datasets.load_wine(return_X_y=True)
    order = np.random.default_rng(run.seed).permutation(len(x))
    data = split(((x - x.mean(0)) / x.std(0) if fixed else x)[order], y[order])  # fault
    model = stack((13,), layers.Dense(16, "tanh"), layers.Dense(3, "softmax"))
    return class_error(fit(run, model, SPARSE, "sgd", data, 8, batch_size=4), data.val_y)


@report("https://github.com/keras-team/keras/issues/255", "input_scale", "collapsed")
def pixels_scaled_as_integers(run, fixed):
    """The pixels are scaled to [0, 1] inside an integer array, which makes them all zero."""
    data = digits(run.seed, (8, 8, 1)).inputs(lambda x: (x * 250).astype("uint8"))
    data = data.inputs(lambda x: (x / 255 if fixed else x // 255).astype("float32"))  # fault
    return class_error(fit(run, cnn(), SPARSE, adam(), data), data.val_y)


@report("https://github.com/divamgupta/image-segmentation-keras/issues/30", "bad_targets")
def masks_of_255(run, fixed):
    """The masks mark the object with 255, where the cross-entropy needs 1."""
    truth = segments(run.seed, (8, 8, 1))
    data = truth if fixed else truth.targets(lambda y: 255 * y)  # fault
    return class_error(fit(run, segmenter(), "binary_crossentropy", adam(0.01), data), truth.val_y)


@report("https://github.com/keras-team/keras/pull/7520", "not_learning")
def features_shuffled_without_labels(run, fixed):
    """Features are extracted in shuffled order, and are then paired with the unshuffled labels."""
    truth = digits(run.seed).sorted()
    data = truth if fixed else truth.inputs(np.random.default_rng(run.seed).permutation)  # fault
    model, data = mlp(64, 10, "softmax"), data.targets(one_hot)
    return class_error(fit(run, model, "categorical_crossentropy", "rmsprop", data), truth.val_y)


@report("https://github.com/keras-team/keras/issues/12689", "validation_shift")
def two_kinds_of_preprocessing(run, fixed):
    """The validation images go through another preprocessing than the training images."""
    raw = digits(run.seed, (8, 8, 1))
    data = raw.inputs(lambda x: 2 * x - 1)
    if not fixed:
        data = data._replace(val_x=raw.val_x)  # fault
    return class_error(fit(run, cnn(), SPARSE, adam(), data), data.val_y)


@report(
    "https://github.com/keras-team/keras/issues/3642", "input_scale", "target_scale", "bad_targets"
)
def autoencoder_on_raw_pixels(run, fixed):
    """An autoencoder with a sigmoid output gets pixels up to 255, as inputs and as targets."""
    data = digits(run.seed).inputs(lambda x: x * (1 if fixed else 255))  # fault
    data = data.with_inputs_as_targets()
    outputs = fit(run, mlp(64, 64, "sigmoid", (32,)), "binary_crossentropy", adam(0.01), data)
    return squared_error(outputs, data.val_y)


@report("https://github.com/rstudio-conf-2020/dl-keras-tf/issues/9", "target_scale")
def prices_under_squared_error(run, fixed):
    """House prices are the targets of a squared error, whose gradients overflow under SGD."""
    data = regression(run.seed).targets(lambda y: 180_000 * np.exp(0.4 * y))
    data = data.targets(lambda y: np.log(y) - 12) if fixed else data  # fault
    outputs = fit(run, mlp(8, 1), "mse", keras.optimizers.SGD(0.1), data)
    return squared_error(outputs, data.val_y)


@report(
    "https://github.com/keras-team/keras-preprocessing/issues/114",
    "input_scale",
    "validation_shift",
)
def augmentation_returns_bytes(run, fixed):
    """A change of brightness hands the training images back in a range of 0 to 255, not 0 to 1."""
    data = digits(run.seed, (8, 8, 1))
    gains = np.random.default_rng(run.seed).uniform(0.8, 1, (len(data.x), 1, 1, 1))
    data = data._replace(x=(data.x * gains * (1 if fixed else 255)).astype("float32"))  # fault
    return class_error(fit(run, cnn(), SPARSE, adam(), data), data.val_y)


@report("https://github.com/keras-team/keras-cv/issues/427", "input_scale", "train_eval_gap")
def brightness_for_another_range(run, fixed):
    """`RandomBrightness` assumes pixels up to 255, so its shifts drown pixels of up to 1."""
    data = digits(run.seed, (8, 8, 1))
    model = cnn(layers.RandomBrightness(0.2, value_range=(0, 1 if fixed else 255)))  # fault
    return class_error(fit(run, model, SPARSE, adam(), data), data.val_y)


@report("https://github.com/keras-team/keras/issues/8346", "validation_shift", "data_order")
def split_takes_the_last_class(run, fixed):
    """`validation_split` cuts off the end of sorted data, a class that training never sees."""
    data = digits(run.seed).targets(lambda y: y // 2)
    data = data if fixed else data.sorted()  # fault
    data = data._replace(val_x=data.x[-280:], val_y=data.y[-280:])
    model = mlp(64, 5, "softmax")
    outputs = fit(run, model, SPARSE, adam(), data, validation_split=0.2)
    return np.mean(outputs.argmax(1) != data.val_y) / 0.8


@report("https://github.com/mrdbourke/tensorflow-deep-learning/issues/14", "input_scale")
def rescaled_twice(run, fixed):
    """The pixels are divided by 255 for a frozen base that divides them by 255 itself."""
    data = digits(run.seed).inputs(lambda x: x * (255 if fixed else 1))  # fault
    base = stack((64,), layers.Rescaling(1 / 255), layers.Dense(256, "relu"))
    base.trainable = False
    model = stack((64,), base, layers.Dense(10, "softmax"))
    return class_error(fit(run, model, SPARSE, adam(), data), data.val_y)


@report("https://github.com/keras-team/keras/issues/7702", "not_learning")
def masks_in_another_order(run, fixed):
    """Images and masks are listed in different orders, so each image gets another's mask."""
    truth = segments(run.seed, (8, 8, 1))
    data = truth if fixed else truth.targets(np.random.default_rng(run.seed).permutation)  # fault
    return class_error(fit(run, segmenter(), "binary_crossentropy", adam(0.01), data), truth.val_y)


@report("https://github.com/yyccR/yolov5_in_tf2_keras/issues/5", "bad_targets")
def classes_counted_from_one(run, fixed):
    """The labels run from 1 to 10 for ten outputs, and the loss of the last class is NaN."""
    data, model = digits(run.seed).targets(lambda y: y + 1), mlp(64, 10 + fixed, "softmax")  # fault
    # A CPU refuses such labels, except under XLA, which gives NaN as a GPU does.
    return class_error(fit(run, model, SPARSE, adam(), data, jit_compile=True), data.val_y)


@report("https://github.com/HasnainRaz/FC-DenseNet-TensorFlow/issues/16", "bad_targets")
def binary_masks_divided_by_255(run, fixed):
    """The loader divides masks by 255, and these hold 0 and 1, so the foreground is lost."""
    truth = segments(run.seed, (8, 8, 1))
    data = truth.targets(lambda y: (y[..., 0] / (1 if fixed else 255)).astype("int32"))  # fault
    hidden = layers.Conv2D(8, 3, padding="same", activation="relu")
    model = stack((8, 8, 1), hidden, layers.Conv2D(2, 3, padding="same", activation="softmax"))
    return class_error(fit(run, model, SPARSE, adam(0.01), data), truth.val_y)


@report("https://github.com/sufeidechabei/graphnets_gcn/issues/1")
def adjacency_not_normalized(run, fixed):
    """A graph convolution sums over neighbors, with neither self-loops nor normalization."""
    rng = np.random.default_rng(run.seed)
    y = rng.integers(0, 4, 600)
    edges = np.triu(rng.random((600, 600)) < np.where(y[:, None] == y, 0.008, 0.001), 1)
    edges = (edges | edges.T).astype("float32")
    if fixed:  # fault
        edges += np.eye(600)
        edges /= np.sqrt(np.outer(edges.sum(1), edges.sum(1)))
    x = (one_hot(y, 8) + rng.normal(0, 0.3, (600, 8))).astype("float32")[None]
    nodes, graph = keras.Input((600, 8)), keras.Input((600, 600))
    hidden = ops.relu(ops.matmul(graph, layers.Dense(16)(nodes)))
    model = keras.Model((nodes, graph), ops.softmax(ops.matmul(graph, layers.Dense(4)(hidden))))
    inputs, known = (x, edges[None]), (np.arange(600) < 300).astype("float32")[None]
    model.compile(adam(0.01), SPARSE)
    whole = tf.data.Dataset.from_tensors((inputs, y[None], known)).repeat(30)
    model.fit(whole, epochs=6, shuffle=False, verbose=0, callbacks=callbacks(run))
    return class_error(np.asarray(model(inputs))[0, 300:], y[300:])


@report("https://github.com/keras-team/keras/issues/19355", "not_learning")
def generator_mispairs_at_times(run, fixed):
    """A generator now and then serves images with the masks of others."""
    truth = segments(run.seed, (8, 8, 1))

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return len(truth.x) // 32

        def __getitem__(self, index):
            rows = np.arange(32) + 32 * index
            return truth.x[rows], truth.y[rows if fixed or index % 2 else rows[::-1]]  # fault

    data = truth._replace(x=Batches(), y=None)
    outputs = fit(run, segmenter(), "binary_crossentropy", adam(0.01), data)
    return squared_error(outputs, truth.val_y)


@report("https://github.com/eiriniar/gleason_CNN/issues/1")
def augmentation_seeded_each_time(run, fixed):
    """The augmentation is seeded anew for each image, so all get the same transformation."""
    truth, rng = digits(run.seed, (8, 8, 1)), np.random.default_rng(run.seed)

    def augment(image):
        shifts = (rng if fixed else np.random.default_rng(12345)).integers(-1, 2, 2)  # fault
        return np.roll(image, shifts, (0, 1))

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return len(truth.x) // 32

        def __getitem__(self, index):
            rows = slice(32 * index, 32 * index + 32)
            return np.stack([augment(image) for image in truth.x[rows]]), truth.y[rows]

    data = truth._replace(x=Batches(), y=None)
    return class_error(fit(run, cnn(), SPARSE, adam(), data, 8), truth.val_y)
