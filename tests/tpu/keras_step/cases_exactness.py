"""A converted model against plain Keras on one device. 250 rows in batches of 64 end with a short one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics, ops

import dlnb
from tests.support.keras_models import (
    ON_JAX,
    RNG,
    TEXTS,
    WORDS,
    X,
    Y,
    assert_as_one_device,
    assert_close,
    classifier,
    mlp,
    seeded,
    state,
    text_model,
)

ignoring_notices = pytest.mark.filterwarnings("ignore::dlnb.core.errors.Notice")


class Traces(keras.Layer):
    def call(self, x, training=None):
        if training:
            SHAPES.append(x.shape[0])
        return x

    def compute_output_shape(self, shape):
        return shape


SHAPES = []


def test_the_short_batch_is_exact_and_is_not_compiled():
    def make():
        optimizer = keras.optimizers.AdamW(0.01, 0.1, epsilon=1e-3, global_clipnorm=0.1)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return mlp(Traces(), layers.BatchNormalization(), optimizer=optimizer, weighted_metrics=["accuracy"])

    options = {"validation_data": (X[:70], Y[:70]), "class_weight": {0: 3, 1: 1, 2: 0.5, 3: 1}}
    converted, plain = assert_as_one_device(make, **options)
    assert_close(*(each.evaluate(X, Y, 64, 0, sample_weight=X[:, 0] ** 2) for each in (converted, plain)))
    SHAPES.clear()
    dlnb.tpu.convert(make(), replicas=8).fit(X, Y, 64, verbose=0)
    assert ([64] if ON_JAX else [8] * 8) == SHAPES


def test_several_inputs_and_outputs_as_dicts_from_a_dataset():
    def make():
        inputs = {"a": keras.Input((6,), name="a"), "b": keras.Input((5,), dtype="int32", name="b")}
        words = layers.Embedding(4, 3, mask_zero=True)(inputs["b"])
        joined = layers.Concatenate()([inputs["a"], layers.LSTM(4)(words)])
        dense = layers.Dense(2, kernel_regularizer="l2")
        model = keras.Model(inputs, {"tags": layers.Dense(4, name="tags")(words), "size": dense(joined)})
        loss = {
            "tags": losses.SparseCategoricalCrossentropy(True, ignore_class=3),
            "size": losses.Huber(reduction="sum"),
        }
        model.compile("sgd", loss, {"tags": 1, "size": 0.01}, {"tags": ["accuracy"], "size": ["mae"]})
        return model

    words = RNG.integers(1, 4, (250, 5)) * (np.arange(5) <= RNG.integers(0, 5, (250, 1)))
    data = tf.data.Dataset.from_tensor_slices(({"a": X, "b": words}, {"tags": words[::-1], "size": X[:, :2]}))
    assert_as_one_device(make, data.batch(64), None, replicas=2)


def test_keras_own_metrics_ignore_padding():
    def make():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(4, "sigmoid")])
        kinds = [metrics.AUC(), metrics.AUC(multi_label=True), metrics.Precision(), metrics.RecallAtPrecision(0.3)]
        kinds += [metrics.F1Score("macro"), metrics.R2Score(), metrics.RootMeanSquaredError(), metrics.TruePositives()]
        kinds += [metrics.BinaryIoU(), metrics.OneHotMeanIoU(4), metrics.CosineSimilarity(), "binary_accuracy"]
        kinds += [metrics.TopKCategoricalAccuracy(2), lambda true, predicted: ops.max(true - predicted, -1)]
        model.compile("sgd", losses.BinaryCrossentropy(reduction="mean_with_sample_weight"), metrics=kinds)
        return model

    converted, _ = assert_as_one_device(make, y=np.eye(4, dtype="float32")[Y], replicas=2, sample_weight=X[:, 0] ** 2)
    assert {each.compiled.limits.no_padding for each in converted._runner._programs.values()} == {""}


class Largest(keras.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.most, self.rows = self.add_variable((), "zeros"), self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.most.assign(ops.maximum(self.most, ops.max(y_pred)))
        self.rows.assign_add(ops.cast(ops.shape(y_pred)[0], "float32"))

    def result(self):
        return self.most + self.rows


class Penalty(keras.Layer):
    def call(self, x):
        self.add_loss(ops.mean(x**2))
        return x


class Subclassed(keras.Model):
    """It has no get_config, so Keras can't clone it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.compile("sgd", "sparse_categorical_crossentropy")
        self(X[:2])

    def call(self, x):
        return self.inner(x)


class OwnLoss(Subclassed):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.sum(ops.std(y_pred, 0)) + ops.sum(x[:, :4] * y_pred) / 100


def contrast(true, predicted):
    return ops.sum((predicted - ops.mean(predicted, 0)) ** 2, -1)


@ignoring_notices
@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp(loss=lambda true, predicted: ops.sqrt(ops.sum(predicted**2)), metrics=[Largest()]),
        lambda: mlp(loss=contrast),
        lambda: mlp(Penalty(), layers.Dense(4, activity_regularizer="l2")),
        lambda: OwnLoss(layers.Dense(4)),
    ],
    ids=["whole-batch loss and metric", "loss that mixes rows", "added losses", "compute_loss"],
)
def test_parts_that_padding_would_change(make):
    assert_as_one_device(make, replicas=2, epochs=1)


def test_a_batch_size_that_the_replicas_do_not_divide():
    assert_as_one_device(lambda: Subclassed(layers.Dense(4, "softmax")), replicas=3, batch_size=50, epochs=1)


@pytest.mark.skipif(ON_JAX, reason="written with TensorFlow's tape")
def test_a_train_step_of_the_models_own():
    class Own(Subclassed):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(data[0]) ** 2)
            self.optimizer.apply_gradients(zip(tape.gradient(loss, self.weights), self.weights, strict=True))
            self._loss_tracker.update_state(loss)
            return {"loss": self._loss_tracker.result()}

    with pytest.warns(UserWarning, match="exact only for a mean"):
        assert_as_one_device(lambda: Own(layers.Dense(4)), replicas=2)


class Running(keras.Layer):
    def build(self, shape):
        self.mean = self.add_weight(shape[1:], "zeros", trainable=False)

    def call(self, x, training=None):
        if training:
            self.mean.assign(0.5 * self.mean + 0.5 * ops.mean(x, 0))
        return x


@ignoring_notices
def test_a_layer_with_running_state_and_validation_in_a_fixed_number_of_steps():
    assert_as_one_device(lambda: mlp(Running()), replicas=2, validation_data=(X, Y), validation_steps=2)


def test_an_embedding_under_adam_with_moving_averages():
    def make():
        model = classifier([keras.Input((6,)), layers.Embedding(8, 4), layers.Flatten()])
        optimizer = keras.optimizers.Adam(0.01, epsilon=1e-3, use_ema=True, global_clipnorm=0.05)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        return model

    assert_as_one_device(make, tokens(), replicas=2)


def nested():
    return classifier([keras.Input((), dtype="string"), keras.Sequential(text_model().layers[:3])])


def tokens():
    return np.array(text_model().layers[0](TEXTS))


def on_tokens():
    return classifier([keras.Input((6,), dtype="int32"), *text_model().layers[1:3]])


class Reader(keras.Model):
    def __init__(self):
        super().__init__()
        self.tokens, self.rest = text_model().layers[0], seeded(on_tokens)
        self.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
        self.build((None,))

    def call(self, x):
        return self.rest(self.tokens(x))


@pytest.mark.parametrize("make", [text_model, nested, Reader])
def test_a_text_model_takes_strings(make):
    model, plain = make(), on_tokens()
    plain.set_weights(model.get_weights())
    converted, options = dlnb.tpu.convert(model, replicas=2), {"batch_size": 64, "shuffle": False, "verbose": 0}
    assert_close(converted.fit(list(TEXTS), Y, **options).history, plain.fit(tokens(), Y, **options).history)
    assert_close(
        converted.predict(tf.data.Dataset.from_tensor_slices(TEXTS).batch(64)), plain.predict(tokens(), verbose=0)
    )
    assert_close(state(converted.sync_to_cpu()), state(plain))


def test_a_lookup_beside_numbers():
    word, numbers = keras.Input((), dtype="string", name="word"), keras.Input((6,), name="numbers")
    hot, dense = layers.StringLookup(vocabulary=WORDS, output_mode="one_hot")(word), layers.Dense(1)
    model = keras.Model([word, numbers], dense(layers.Concatenate()([hot, numbers])))
    model.compile("sgd", "mse")
    wanted = dense(np.concatenate([np.eye(7)[Y + 1], X], 1).astype("float32"))
    assert_close(dlnb.tpu.convert(model).predict({"word": np.array(WORDS)[Y], "numbers": X}), np.array(wanted))


@pytest.mark.parametrize("replicas", [1, 2])
def test_several_steps_in_a_call(replicas):
    assert_as_one_device(lambda: mlp(steps_per_execution=3), replicas=replicas, batch_size=32)
