"""The time to a verdict, and a converted model's speed: `python -m benchmarks.tpu [PART ...]`."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import dlnb
from benchmarks.timing import in_turn, print_table, ratios, run_parts, spread
from dlnb.tpu.compiler import local_tpu

BACKENDS = ("jax", "tensorflow")
SMALL = ("MLP", "CNN", "LSTM", "transformer")


def build(name: str, **options: Any) -> Any:
    import keras
    from keras import layers

    if name == "ResNet50":
        model = keras.applications.ResNet50(weights=None)
    else:
        x = inputs = keras.Input({"MLP": (784,), "CNN": (28, 28, 1)}.get(name, (32,)))
        if name == "MLP":
            x = layers.Dense(128, "relu")(layers.Dense(256, "relu")(x))
        elif name == "CNN":
            for filters in (16, 32):
                x = layers.MaxPool2D()(layers.BatchNormalization()(layers.Conv2D(filters, 3, activation="relu")(x)))
            x = layers.Flatten()(x)
        elif name == "LSTM":
            x = layers.LSTM(128)(layers.Embedding(1000, 128)(x))
        else:
            x = layers.Embedding(1000, 128)(x)
            for _ in range(2):
                x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
                x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(256, "gelu")(x)))
            x = layers.GlobalAveragePooling1D()(x)
        model = keras.Model(inputs, layers.Dense(10, "softmax")(x))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def _on(backend: str, work: Callable[[str], list[str]], name: str) -> list[str]:
    """In a new process, with an empty cache."""
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"KERAS_BACKEND": backend, "DLNB_HOME": home, "TF_CPP_MIN_LOG_LEVEL": "3"}
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(work, (name,))


def _verdict(name: str) -> list[str]:
    model, times = build(name), []
    for each in (model, model, build(name)):
        start = time.perf_counter()
        report = dlnb.tpu.check(each, "v5e-8", batch_size=1024, progress=False)
        times.append(f"{time.perf_counter() - start:.2f}")
        assert report.fits, str(report)
    return times


def verdict() -> None:
    rows = ([name, backend, *_on(backend, _verdict, name)] for name in (*SMALL, "ResNet50") for backend in BACKENDS)
    print_table(["Seconds", "Backend", "First", "Repeat", "The same model, built anew"], rows)


def _fit(name: str) -> list[str]:
    plain, converted = build(name, jit_compile=True), dlnb.tpu.convert(build(name))
    rng, rows = np.random.default_rng(0), 32 * (200 if name == "MLP" else 25)
    x, y = rng.integers(0, 2, (rows, *plain.input_shape[1:])).astype("float32"), rng.integers(0, 10, rows)

    def seconds(model: Any, epochs: int = 2) -> float:
        start = time.perf_counter()
        model.fit(x, y, batch_size=32, epochs=epochs, verbose=0)
        return (time.perf_counter() - start) / epochs / (rows / 32)

    for model in (plain, converted):
        seconds(model, 3)
    times = in_turn({model: lambda model=model: seconds(model) for model in (plain, converted)}, 7)
    return [f"{1000 * np.median(times[plain]):.1f} ms", spread(ratios(times[plain], times[converted]))]


def fit() -> None:
    """On one device, beside plain Keras with XLA. Above 1x, the converted model is faster."""
    rows = ([name, backend, *_on(backend, _fit, name)] for name in SMALL for backend in BACKENDS)
    print_table(["Model", "Backend", "Plain Keras's step", "Converted"], rows)


if __name__ == "__main__":
    os.environ |= local_tpu.OFFLINE
    run_parts([verdict, fit], "v5e-8, in batches of 1,024")
