import json
import tempfile
from collections import Counter, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from safetensors.torch import load_file, save_file

from dlnb.pipeline.common.serialization import Encoder, decode


def round_trip(value):
    encoder = Encoder()
    text = json.dumps(encoder.encode(value), allow_nan=False)
    with tempfile.TemporaryDirectory() as folder:
        save_file(encoder.tensors(), f"{folder}/state")
        return decode(json.loads(text), {name: each.clone() for name, each in load_file(f"{folder}/state").items()})


def spelled(value):
    """Equal only for values of the same types and bits, NaN included."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout, value.shape, repr(value.to_dense().tolist())
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), spelled(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return type(value), list(map(spelled, value))
    return type(value), sorted(map(repr, value)) if isinstance(value, set) else repr(value)


keys = st.one_of(st.text(max_size=3), st.integers(), st.tuples(st.integers(), st.booleans()), st.just("tensor"))
shapes = st_numpy.array_shapes(min_dims=0, min_side=0, max_side=3)
arrays = st_numpy.arrays(st.sampled_from(["?", "u1", "<i8", ">i4", "<f4", "<f8", "<c8"]), shapes)
types = st.sampled_from([torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex64])
tensors = st.builds(lambda shape, dtype: (3 * torch.randn(shape)).to(dtype), shapes, types)
leaves = st.one_of(keys, st.none(), st.floats(), st.binary(max_size=4), types, arrays, tensors, st.sets(keys))
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner), st.tuples(inner), st.dictionaries(keys, inner), st.lists(inner).map(deque)
    ),
    max_leaves=10,
)


@given(values)
def test_any_state_comes_back_as_it_was(value):
    assert spelled(round_trip(value)) == spelled(value)


def test_views_sparse_tensors_and_numpy_scalars():
    base = torch.arange(12.0).view(3, 4)
    value = [base, base.T, base[1], base[0].expand(2, 4), base.to_sparse(), np.float64(0.1), Counter([3, 3])]
    assert spelled(round_trip(value)) == spelled(value)


def test_a_tied_weight_is_stored_once():
    weight, encoder = torch.ones(3), Encoder()
    encoder.encode({"embed": weight.detach(), "head": weight.detach(), "equal": torch.ones(3)})
    assert list(encoder.tensors()) == ["embed", "equal"]


@pytest.mark.parametrize("value", [print, object(), np.array([object()]), torch.nn.ReLU()])
def test_what_only_code_could_rebuild_is_refused(value):
    with pytest.raises(TypeError, match=r"can't store state\.0\.x"):
        Encoder().encode({"state": [{"x": value}]})
