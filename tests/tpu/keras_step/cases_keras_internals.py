"""Every private name of Keras and TensorFlow exists, and a release without one loses only the part that needs it."""

import pytest

import dlnb
from dlnb.core.private_names import PrivateNames
from dlnb.tpu.compiler import client
from dlnb.tpu.keras_step import keras_internals as internals
from tests.support.keras_models import ON_JAX, TEXTS, X, Y, mlp, text_model

GROUPS = {name: each for name, each in vars(internals).items() if isinstance(each, PrivateNames)}


def check(**options):
    return dlnb.tpu.check(mlp(), batch_size=64, progress=False, **options)


def predict(**options):
    return dlnb.tpu.convert(mlp(), **options).predict(X[:8])


@pytest.mark.parametrize("name", GROUPS)
def test_each_name_exists(name):
    assert GROUPS[name].problem == "" or (ON_JAX and name.startswith("TF_"))


def test_a_renamed_attribute_is_named():
    assert "keras.Layer has no _gone" in internals._names("keras", "work", {"keras.Layer": "_layers _gone"}).problem


@pytest.mark.parametrize(
    ("name", "refused", "working"),
    [
        ("STEP", check, lambda: None),
        ("DATA", predict, check),
        ("SHAPES", check, lambda: check(sample=(X, Y))),
        ("MIXED_PRECISION", lambda: predict(precision="bf16"), predict),
        ("HOST_LAYERS", lambda: dlnb.tpu.convert(text_model()).predict(TEXTS[:8]), predict),
        ("TRAINING", predict, check),
        *[("TF_TRAINING", predict, check), ("TF_GRAPHS", check, predict)] * (not ON_JAX),
    ],
)
def test_a_missing_name_stops_only_its_part(monkeypatch, name, refused, working):
    group = GROUPS[name]
    gone = PrivateNames(group.library, group.purpose, gone="keras._removed", **group.paths)
    monkeypatch.setattr(group, "__dict__", vars(gone))
    monkeypatch.setattr(client, "why_unavailable", lambda: "No compiler.")
    with pytest.raises(ImportError, match=f"can't {group.purpose} with {group.library}.*Install a newer dlnb"):
        refused()
    working()
