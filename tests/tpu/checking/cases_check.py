"""The real TPU compiler, on models that pass and on models that must fail."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from keras import layers, ops

import dlnb
from dlnb.tpu import api
from dlnb.tpu.compiler import client, targets
from tests.support.keras_models import ON_JAX, X, Y, assert_close, classifier, mlp, state, text_model

needs_libtpu = pytest.mark.skipif(bool(client.why_unavailable()), reason="needs libtpu")


def check(model, target="v5e-8", batch_size=256, **options):
    return dlnb.tpu.check(model, target, batch_size=batch_size, progress=False, **options)


def kinds(report):
    return [(each.kind, each.layer) for each in report.findings]


def wide(width=1024):
    return classifier([keras.Input((width,)), layers.Dense(width, "relu", name="hidden")])


class Faulty(keras.Layer):
    def __init__(self, function):
        super().__init__(name="faulty")
        self.function = function

    def call(self, x):
        return self.function(x)

    def compute_output_shape(self, shape):
        return shape


@needs_libtpu
def test_figures_that_can_be_worked_out_on_every_generation():
    model, names = wide(), ["v2-8", "v3-8", "v4-8", "v5litepod-8", "v5p-8", "v6e-1", "tpu7x-8"]
    names = names[::2] if ON_JAX else names[1::2]  # The child is the same for both.
    before = state(model)
    reports = check(model, names, 8192)
    assert [each.devices for each in reports] == ([8, 4, 4, 8] if ON_JAX else [8, 8, 1])
    assert ("v2-8" if ON_JAX else "v5e-8") in str(reports)
    for report in reports:
        assert (report.compiles, report.fits, report.findings) == (True, True, [])
        assert report.flops == pytest.approx(2 * 2 * 8192 * 1024**2, rel=0.1)  # Forward, and the weights' gradient.
        least = 4 * 1024 * (1024 + 8192 // report.devices)
        assert least < report.memory_bytes < 5 * least and 0 < report.step_seconds < 1e-3
    assert_close(state(model), before, 0)
    assert not model.optimizer.built and reports.plot().axes


@needs_libtpu
def test_a_repeat_is_cached_and_a_change_is_not(monkeypatch):
    asked = []
    monkeypatch.setattr(client.Compiler, "_compile", lambda *args: asked.append(1) or {"memory": 1, "flops": 1})
    scale = [2.0]
    model, own = mlp(layers.Dropout(0.1)), mlp(Faulty(lambda x: x * scale[0]))

    def compiles(model):
        asked.clear()
        check(model, "v6e-4")
        return bool(asked)

    assert [compiles(model), compiles(model), compiles(mlp(layers.Dropout(0.1)))] == [True, False, False]
    model.layers[1].rate = 0.2
    assert compiles(model)
    model.layers[0].trainable = False
    assert compiles(model) and compiles(own) and not compiles(own)
    scale[0] = 3.0
    assert compiles(own)


@needs_libtpu
def test_a_batch_that_does_not_fit_and_the_largest_that_does():
    blown = layers.Dense(2**15, "tanh", name="blown")
    model = classifier([keras.Input((1024, 8)), blown, layers.Dense(128), layers.GlobalAveragePooling1D()])
    report = check(model, "v5e-1", 1024, largest_batch=True)
    assert (report.compiles, report.fits, kinds(report)) == (False, False, [("out-of-memory", "blown")])
    assert report.memory_bytes > report.capacity_bytes
    assert check(model, "v5e-1", report.largest_batch).fits
    assert check(model, "v5e-1", int(1.15 * report.largest_batch)).fits is False


def call_back(x):
    if ON_JAX:
        import jax

        return x + jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), ops.stop_gradient(x))
    return x + tf.ensure_shape(tf.numpy_function(np.sin, [x], tf.float32), x.shape)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x + ops.sum(x[x > 0]), "dynamic-shape"),
        (lambda x: x + np.asarray(x).mean(), "host-op"),
        (call_back, "host-op"),
    ],
)
@needs_libtpu
def test_faults_name_their_layer(function, kind):
    report = check(mlp(Faulty(function)))
    assert kinds(report)[0] == (kind, "faulty"), str(report)
    assert report.compiles is False or (function is call_back and ON_JAX) or kind == "dynamic-shape"


@needs_libtpu
def test_a_failure_with_no_rule_is_traced_to_its_layer():
    def unheard_of(x):
        if ON_JAX:
            import jax

            return x + jax.ffi.ffi_call("unheard_of", jax.ShapeDtypeStruct(x.shape, x.dtype))(ops.stop_gradient(x))
        return x + tf.math.real(tf.linalg.eigvals(ops.stop_gradient(x[:8])))

    report = check(mlp(Faulty(unheard_of), layers.Dense(8)))
    assert report.compiles is False and kinds(report)[0] == ("unsupported", "faulty"), str(report)


@needs_libtpu
def test_waste_and_float64():
    model = classifier(
        [keras.Input((512,)), layers.Dense(130, name="odd"), layers.Dense(128, dtype="float64", name="double")]
    )
    assert {("float64", "double"), ("padding", "odd"), ("uneven-batch", None)} <= set(
        kinds(check(model, batch_size=250))
    )


@needs_libtpu
def test_it_works_while_another_process_holds_libtpu():
    code = "import jax.experimental.topologies as t; t.get_topology_desc('v5e:2x2', 'tpu'); print(); input()"
    env = os.environ | client._ENVIRONMENT | {"ALLOW_MULTIPLE_LIBTPU_LOAD": "0"}
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
    ) as holder:
        holder.stdout.readline()
        assert check(wide(640)).fits
        holder.communicate(b"\n")


def test_the_compilers_process_starts_and_answers():
    with contextlib.closing(client.Compiler()) as compiler:
        assert compiler.ask("not StableHLO", 0, targets.find("v5e-1")).unavailable.startswith("JAX ")


def test_without_libtpu_the_figures_are_estimates_and_there_is_no_verdict(monkeypatch):
    monkeypatch.setattr(client, "why_unavailable", lambda: "No compiler.")
    one, four = check(wide(), ["v5e-1", "v5e-4"], 4096)
    for report in (one, four):
        assert (report.compiles, report.fits, report.findings) == (None, None, []), str(report)
        assert report.flops == pytest.approx(2 * 2 * 4096 * 1024**2, rel=0.1) and "a step, estimated" in str(report)
    # The weights are on every device, and the batch's 16 MB are divided among them.
    assert 4 * 1024**2 < four.memory_bytes < one.memory_bytes - 12e6


@pytest.mark.skipif(not ON_JAX, reason="the call is JAX's")
def test_without_libtpu_what_the_cpu_compiler_refuses_is_named(monkeypatch):
    import jax

    def unknown(x):
        return x + jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(ops.stop_gradient(x))

    monkeypatch.setattr(client, "why_unavailable", lambda: "No compiler.")
    report = check(mlp(Faulty(unknown)))
    assert (report.compiles, kinds(report)[0]) == (None, ("unsupported", "faulty")), str(report)
    assert "CPU compiler" in report.findings[0].evidence and report.memory_bytes is None


def test_a_step_that_does_not_fit_names_its_layer_and_the_largest_batch(monkeypatch):
    def answer(self, module, batch_arguments, target):
        rows = int(re.search(r"tensor<(\d+)x8xf32>", module.partition("@main")[2])[1])
        size = rows * target.capacity // 1000
        return client.Answer(size) if rows <= 1000 else client.Answer(error=f"RESOURCE_EXHAUSTED: Used {size}B")

    monkeypatch.setattr(client.Compiler, "ask", answer)
    monkeypatch.setattr(client, "why_unavailable", lambda: "")
    model = classifier([keras.Input((8,)), layers.Dense(128, name="blown")])
    report = check(model, "v5e-1", 2000, largest_batch=True)
    assert (report.compiles, report.fits, kinds(report)) == (False, False, [("out-of-memory", "blown")])
    assert "needs 16.9 GB more than its 16.9 GB" in str(report) and 1000 / 1.07 <= report.largest_batch <= 1000


def test_a_sample_that_does_not_suit_is_no_verdict():
    with pytest.raises(ValueError, match="sample"):
        check(mlp(), sample=(X[:, :5], Y))


def test_a_lambda_that_cannot_be_traced_is_blamed_and_not_the_data():
    report = check(mlp(layers.Lambda(lambda x: x.no_such_method(), output_shape=lambda shape: shape, name="own")))
    assert report.compiles is False and kinds(report)[0] == ("unsupported", "own")


@needs_libtpu
def test_text_is_left_to_the_host_and_unfixed_lengths_need_a_sample():
    report = check(text_model())
    assert report.compiles and kinds(report)[0] == ("host-op", "tokens")
    model = classifier([keras.Input((None, 3), name="frames"), layers.GRU(128)])
    assert check(model).compiles is None and kinds(check(model)) == [("dynamic-shape", "frames")]
    assert api.check_as_converted(model, "v5e-8", 256, X.reshape(-1, 2, 3), "bf16", progress=False).compiles


@needs_libtpu
def test_a_subclassed_model_and_an_old_file(tmp_path):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(4)

        def call(self, inputs):
            return [self.dense(inputs["a"]), self.dense(inputs["b"])]

    model = Own()
    model({"a": X, "b": X})
    model.compile("adam", ["mse", keras.losses.SparseCategoricalCrossentropy(True)])
    assert check(model).compiles and check(model, sample=({"a": X, "b": X}, [X[:, :4], Y])).compiles
    mlp().save(tmp_path / "old.h5")
    assert check(str(tmp_path / "old.h5")).compiles


def test_a_small_uneven_batch_is_told_what_evens_it_and_what_fills_it(monkeypatch):
    monkeypatch.setattr(client, "why_unavailable", lambda: "No compiler.")
    report = check(mlp(layers.Dense(128)), batch_size=7)
    fixes = {each.kind: each.advice for each in report.findings if not each.layer}
    assert fixes == {"uneven-batch": "Use a batch size of 8.", "padding": "A batch size of 64 would fill them."}


def test_without_libtpu_the_other_checks_run(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    report = check(wide(130), batch_size=250)
    assert (report.compiles, report.fits) == (None, None) and "x86-64" in str(report)
    assert ("padding", "hidden") in kinds(report)
    with pytest.raises(ValueError, match="Did you mean v5e-8.*\n.*v6e-1"):
        check(wide(), "v5e8")


@pytest.mark.parametrize("ending", ["crash", "interrupt"])
def test_the_kernel_outlives_the_compiler(ending):
    def compilers():
        return [each for each in psutil.Process().children() if str(client._SERVER) in each.cmdline()]

    def end():
        while not compilers():
            time.sleep(0.01)
        compilers()[0].send_signal(signal.SIGSEGV) if ending == "crash" else os.kill(os.getpid(), signal.SIGINT)

    model, thread = wide(256 + 128 * (ending == "crash")), threading.Thread(target=end, daemon=True)
    thread.start()
    if ending == "crash":
        assert "crashed" in str(check(model))
    else:
        with pytest.raises(KeyboardInterrupt):
            check(model)
    assert compilers() == [] and check(model).memory_bytes
