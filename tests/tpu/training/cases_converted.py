"""A converted model's life: what it carries over, what it leaves alone, and what it gives back."""

import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import dlnb
from dlnb.tpu.compiler import local_tpu
from tests.support.counting import in_new_python
from tests.support.keras_models import (
    ON_JAX,
    TEXTS,
    X,
    Y,
    assert_as_one_device,
    assert_close,
    mlp,
    seeded,
    state,
    text_model,
)

QUIET = {"batch_size": 64, "shuffle": False, "verbose": 0}


def test_it_goes_on_from_the_originals_state_and_leaves_that_alone_until_asked():
    plain, model = seeded(mlp), seeded(mlp)
    for each in (plain, model):
        each.fit(X, Y, **QUIET)
    before, attributes, history = state(model), set(vars(model)), model.history
    converted = dlnb.tpu.convert(model, replicas=2)
    converted.fit(X, Y, **QUIET)
    assert_close(state(model), before, 0)
    assert set(vars(model)) == attributes and model.history is history
    assert (converted.replicas, converted.platform) == (2, "cpu") and "No TPU is in use" in repr(converted)
    converted.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        converted.predict(X)
    assert converted.sync_to_cpu() is model
    model.fit(X, Y, **QUIET)
    plain.fit(X, Y, epochs=2, **QUIET)
    assert_close(state(model), state(plain))


def test_callbacks_change_the_rate_stop_and_restore(tmp_path):
    def callbacks(name):
        return [
            keras.callbacks.LearningRateScheduler(lambda epoch, _: [0.1, 0.01, 50, 50, 50][epoch]),
            keras.callbacks.EarlyStopping(restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(tmp_path / f"{name}.keras", save_best_only=True),
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen[name].append(logs["loss"])),
        ]

    seen, plain, converted = {"plain": [], "ours": []}, seeded(mlp), dlnb.tpu.convert(seeded(mlp), replicas=2)
    for name, each in {"plain": plain, "ours": converted}.items():
        assert len(each.fit(X, Y, epochs=5, validation_split=0.2, callbacks=callbacks(name), **QUIET).epoch) < 5
    assert_close(seen["ours"][:8], seen["plain"][:8])
    assert_close(converted.sync_to_cpu().get_weights(), plain.get_weights())
    assert_close(*(state(keras.saving.load_model(tmp_path / f"{name}.keras")) for name in seen))


def test_epochs_of_a_fixed_length_go_on_through_the_data():
    data = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(64)
    plain, converted = seeded(mlp), dlnb.tpu.convert(seeded(mlp))
    options = {"epochs": 4, "initial_epoch": 1, "steps_per_epoch": 3, "verbose": 0, "shuffle": False}
    assert_close(converted.fit(data, **options).history, plain.fit(data, **options).history)


def test_quick_steps_are_joined_with_the_same_result(monkeypatch):
    monkeypatch.setattr("dlnb.tpu.training.steps_per_call.StepsPerCall.steps", lambda *_: 5)
    converted, _ = assert_as_one_device(mlp, replicas=1, batch_size=16)
    assert any(program.loops for program in converted._runner._programs.values())


def test_an_interrupt_keeps_every_step():
    model = seeded(mlp)
    before, converted = state(model), dlnb.tpu.convert(model)
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda n, logs: n == 2 and os.kill(os.getpid(), signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        converted.fit(X, Y, callbacks=[stop], **QUIET)
    assert_close(state(model), before, 0)
    plain = seeded(mlp)
    plain.fit(X[:192], Y[:192], **QUIET)
    assert_close(state(converted.sync_to_cpu()), state(plain))


def test_bfloat16_inside_and_float32_outside():
    class Spy(keras.Layer):
        def call(self, x):
            seen.add(keras.backend.standardize_dtype(x.dtype))
            return x

    seen = set()
    model = seeded(lambda: mlp(Spy(), layers.BatchNormalization()))
    converted = dlnb.tpu.convert(model, precision="bf16")
    assert converted.fit(X, Y, **QUIET).history["loss"][0] < 2 and "bfloat16" in seen
    found, wanted = converted.predict(X), converted.sync_to_cpu().predict(X, verbose=0)
    assert found.dtype == np.float32 and 1e-5 < np.abs(found - wanted).max() < 0.03
    assert {layer.dtype_policy.name for layer in model.layers} == {"float32"}


def test_bfloat16_does_not_round_ids():
    class Words(keras.Layer):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(5000, 4, keras.initializers.RandomNormal(0, 1, 0))

        def call(self, ids):
            return self.table(ids)

    model, ids = keras.Sequential([keras.Input((1,)), Words(), layers.Dense(2)]), np.arange(4000.0, 4032)[:, None]
    model.compile("sgd", "mse")
    assert_close(dlnb.tpu.convert(model, precision="bf16").predict(ids), model.predict(ids, verbose=0), 0.03)


def test_plain_keras_loads_what_is_saved(tmp_path):
    converted = dlnb.tpu.convert(text_model(), replicas=2)
    converted.fit(TEXTS, Y, **QUIET)
    converted.save(tmp_path / "text.keras")
    code = f"""
    import sys, keras
    model = keras.saving.load_model({str(tmp_path / "text.keras")!r})
    print("dlnb" in sys.modules, int(model.optimizer.iterations))
    """
    assert in_new_python(code) == "False 4" and [each.name for each in tmp_path.iterdir()] == ["text.keras"]
    assert_close(dlnb.tpu.convert(tmp_path / "text.keras").predict(TEXTS), converted.predict(TEXTS))


def test_a_tpu_that_the_backend_cannot_use_is_an_error(tmp_path, monkeypatch):
    (device := tmp_path / "sys/bus/pci/devices/0000:00:04.0").mkdir(parents=True)
    (device / "vendor").write_text("0x1ae0\n")
    (device / "device").write_text("0x006f\n")
    monkeypatch.setattr(local_tpu, "ROOT", tmp_path)
    with pytest.raises(RuntimeError, match="JAX_PLATFORMS is cpu" if ON_JAX else "KERAS_BACKEND=jax"):
        dlnb.tpu.convert(mlp())
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "127.0.0.1,127.0.0.2")
    with pytest.raises(RuntimeError, match="spans several hosts" if ON_JAX else "KERAS_BACKEND=jax"):
        dlnb.tpu.convert(mlp())


def test_mistakes(tmp_path):
    import torch

    lambdas = keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: x + 1)])
    lambdas.save(tmp_path / "lambda.keras")
    legacy = type("Model", (), {"__module__": "tf_keras.src.engine.training"})()
    for model, words in [
        (keras.Sequential([layers.Dense(1)]), "not built"),
        (lambdas, "not compiled"),
        (torch.nn.Linear(1, 1), "PyTorch"),
        (legacy, "Keras 2"),
        (tmp_path / "lambda.keras", "safe mode"),
        (tmp_path / "none.keras", "no file"),
        (3, "got a int"),
    ]:
        with pytest.raises(dlnb.Error, match=words):
            dlnb.tpu.convert(model)
    converted = dlnb.tpu.convert(mlp())
    with pytest.raises(ValueError, match="dataset.batch"):
        converted.fit(tf.data.Dataset.from_tensor_slices((X, Y)), verbose=0)
    with pytest.raises(ValueError, match="batch_size"):
        converted.fit(X, Y, batch_size=0)
