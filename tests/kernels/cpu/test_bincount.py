import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dlnb
from dlnb.kernels.cpu import count_tables, jit
from tests.support.counting import COUNTS, INTEGERS, expected, same


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("dtype", [*INTEGERS, "bool", "float16", "float32", "float64"])
def test_every_type_counts_as_numpy_does(dtype, count, rng):
    values = rng.integers(0, 120, count).astype(dtype)
    wanted = np.bincount(values.astype(np.int64))
    same(dlnb.bincount(values), wanted)
    result = dlnb.bincount(torch.from_numpy(values))
    assert isinstance(result, torch.Tensor)
    same(result, wanted)


def test_calls_written_for_the_peers():
    values, weights = [2, 1, 1, 4], [0.5, 1.0, 2.0, 0.0]
    same(dlnb.bincount(values), np.bincount(values))
    same(dlnb.bincount(values, weights, 7), np.bincount(values, weights, 7))
    same(dlnb.bincount(values, minlength=None), np.bincount(values))
    tensor, amounts = torch.tensor(values), torch.tensor(weights)
    same(dlnb.bincount(input=tensor, weights=amounts, minlength=2), torch.bincount(tensor, amounts, 2).numpy())
    same(dlnb.bincount(tensor, weights), np.bincount(values, weights))
    for size in (6, np.int32(6), tensor.max() + 2):
        same(dlnb.bincount(tensor.view(2, 2).float(), size), np.bincount(values, minlength=6))
    same(dlnb.bincount(torch.tensor(3)), np.bincount([3]))


@pytest.mark.parametrize("empty", [[], np.zeros(0, np.uint8), torch.zeros(3, 0), torch.zeros(0, dtype=torch.long)])
def test_empty_input(empty):
    same(dlnb.bincount(empty), np.zeros(0, np.int64))
    same(dlnb.bincount(empty, minlength=2), np.zeros(2, np.int64))
    same(dlnb.bincount(empty, np.zeros(np.shape(empty)), size=3), np.zeros(3))
    for dim in range(np.ndim(empty)):
        same(dlnb.bincount(empty, size=2, dim=dim), expected(empty, size=2, dim=dim))
        same(dlnb.bincount(empty, dim=dim), expected(empty, dim=dim))


def _late(values, value):
    values[-5] = value  # Where no sample looks.
    return values


SHAPES = {
    "two bins": lambda rng, n: rng.integers(0, 2, n),
    "a thousand bins": lambda rng, n: rng.integers(0, 1000, n),
    "a late value just past the others": lambda rng, n: _late(rng.integers(0, 20, n), 29),
    "equal": lambda rng, n: np.full(n, 7),
    "sorted": lambda rng, n: np.sort(rng.integers(0, 300, n)),
    "runs and a late value": lambda rng, n: _late(np.sort(rng.integers(0, 30, n)), 5000),
    "heavy tail": lambda rng, n: np.minimum(rng.zipf(2, n), 10**6).astype(np.int32),
    "beyond the cache": lambda rng, n: _late(rng.integers(0, 2**18, n), 2**20 + 9),
    "hot bins beyond the cache": lambda rng, n: np.where(rng.random(n) < 0.9, 2**19 - 1, rng.integers(0, 2**18, n)),
    "a last bin that wraps to zero": lambda rng, n: np.r_[1, 2, np.full(256, 2**18 + 5), rng.integers(0, 2**18, n)],
    "sparse": lambda rng, n: _late(rng.integers(0, 9, n), 9_000_000),
    "bytes": lambda rng, n: rng.integers(0, 256, n, np.uint8),
    "bytes at an odd address": lambda rng, n: rng.integers(0, 40, n + 2, np.uint8)[1:-2],
    "few bytes": lambda rng, n: _late(rng.choice(np.array([0, 3, 200], np.uint8), n), 255),
    "runs of bytes": lambda rng, n: np.sort(rng.integers(0, 256, n, np.uint8)),
    "short runs of bytes": lambda rng, n: rng.integers(0, 99, n // 9, np.uint8).repeat(9),
    "all of int8": lambda rng, n: rng.integers(0, 128, n, np.int8),
}


@pytest.mark.slow
@pytest.mark.parametrize("length", [40_001, 600_001, 2_500_001])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_path_with_and_without_a_size_and_values_to_drop(shape, length, rng, threads):
    values = SHAPES[shape](rng, length)
    assert jit.loop(jit.LARGE, "interleaved", values.dtype)
    assert jit.loop(jit.LARGE, "rows", values.dtype, None)
    top = int(values.max())
    for count in (1, 3):
        threads(count)
        same(dlnb.bincount(values), np.bincount(values))
    same(dlnb.bincount(values, size=top + 3), np.bincount(values, minlength=top + 3))
    for least in (top // 2, top, top + 40):
        same(dlnb.bincount(values, minlength=least), np.bincount(values, minlength=least))
    for size in (0, top // 2, top):
        same(dlnb.bincount(values, size=size, out_of_range="drop"), expected(values, size=size))
    with pytest.raises(ValueError, match=rf"input\[{values.argmax()}\] is {top}, but there are only {top} bins"):
        dlnb.bincount(values, size=top)
    if values.dtype.kind == "i":
        values[rng.integers(0, len(values), 3000)] = -100
        same(dlnb.bincount(values, out_of_range="drop"), expected(values))
        with pytest.raises(ValueError, match=rf"input\[{values.argmin()}\] is -100"):
            dlnb.bincount(values)


def _unaligned(array):
    space = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    space[...] = array
    return space


def _read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


LAYOUTS = [
    lambda array: array,
    np.asfortranarray,
    lambda array: np.flip(np.flip(array).copy()),
    lambda array: array.repeat(2, -1)[..., ::2],
    lambda array: array.astype(array.dtype.newbyteorder()),
    _unaligned,
    _read_only,
]


@pytest.mark.slow
@settings(max_examples=250)
@given(st.data())
def test_any_shape_layout_weights_and_options(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    shape = data.draw(st.lists(st.integers(1, 4), max_size=2))
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.sampled_from([1, 9, 3001, 70_000, 530_000])))
    shape = [min(length, 2) if max(shape) > 10**5 > length else length for length in shape]
    drop, top = data.draw(st.booleans()), data.draw(st.sampled_from([1, 6, 100]))
    values = rng.integers(-2 * drop, top, shape).astype(data.draw(st.sampled_from(["int8", "int64", "float32"])))
    kind = data.draw(st.sampled_from([None, "bool", "int64", "float64"]))
    weights = kind and rng.integers(-3, 9, shape).astype(kind)
    options = data.draw(st.sampled_from([{}, {"minlength": 7}, {"size": 4 if drop else top + 1}]))
    options = {**options, "dim": data.draw(st.sampled_from([None, *range(-len(shape), len(shape))]))}
    laid = [None if array is None else data.draw(st.sampled_from(LAYOUTS))(array) for array in (values, weights)]
    result = dlnb.bincount(*laid, **options, out_of_range="drop" if drop else "raise")
    same(result, expected(values, weights, **options))
    assert result.flags.c_contiguous and result.flags.writeable


@pytest.mark.parametrize("count", COUNTS)
def test_a_memory_mapped_file(count, rng, tmp_path):
    values = rng.integers(0, 50_000, count).astype(np.uint16)
    values.tofile(tmp_path / "tokens")
    result = dlnb.bincount(np.memmap(tmp_path / "tokens", np.uint16, "r"))
    assert type(result) is np.ndarray
    same(result, np.bincount(values))


@pytest.mark.parametrize("count", COUNTS)
def test_true_is_one_whatever_its_byte(count, rng):
    raw = rng.choice(np.array([0, 1, 255], np.uint8), count)
    same(dlnb.bincount(raw.view(bool)), np.bincount(raw != 0))
    same(dlnb.bincount(raw, raw.view(bool)), expected(raw, raw != 0))


def test_counts_past_two_to_the_32(threads):
    threads(1)  # So that one table sees them all.
    values = np.broadcast_to(np.full(2**20, 3, np.uint8), (2**12 + 1, 2**20))
    same(dlnb.bincount(values), np.array([0, 0, 0, 2**32 + 2**20]))


def test_32_bit_counters_are_emptied_before_they_fill():
    loop = jit.loop(jit.LARGE, "runs", np.dtype(np.uint8))
    count_table, piece = (
        count_tables.Interleaved(loop, count_tables.Limits(1, 256, 2**64 - 1), copies=1),
        np.ones(2**20, np.uint8),
    )
    for _ in range(2**12 + 1):
        count_table.add(piece)
    result = np.zeros(count_table.length(), np.int64)
    count_table.add_to(result)
    same(result, np.array([0, 2**32 + 2**20]))


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8", "uint32"])
def test_integer_weights_sum_exactly(dtype, count, rng):
    values = rng.integers(0, 3, count)
    weights = rng.integers(np.iinfo(dtype).min // 2**30 * 9 - 1 + (dtype[0] == "u"), 100, count).astype(dtype)
    weights[0] = min(2**62 + 1, np.iinfo(dtype).max)
    wanted = [sum(weights[values == value].tolist()) for value in range(3)]
    same(dlnb.bincount(values, weights), np.array(wanted))
    same(dlnb.bincount(torch.from_numpy(values), torch.from_numpy(weights)), np.array(wanted))


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn])
def test_float_weights_add_up_in_float64(dtype, count):
    values, weights = torch.randint(5, (count,)), torch.rand(count).to(dtype)
    result = dlnb.bincount(values, weights)
    assert result.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    wanted = torch.bincount(values, weights.double()).to(result.dtype)
    torch.testing.assert_close(result, wanted, rtol=1e-12 if dtype == torch.float64 else 2e-7, atol=0)
    same(dlnb.bincount(values.to(dtype)), np.bincount(values))


def test_float32_ones_add_up_past_two_to_the_24():
    count = 2**24 + 2**20
    same(dlnb.bincount(np.zeros(count, np.uint8), np.ones(count, np.float32)), np.array([count], np.float32))


def test_a_weight_of_zero_or_nan_keeps_its_bin(rng):
    for count in COUNTS:
        values, weights = _late(rng.integers(0, 3, count), 900), _late(np.ones(count), 0)
        weights[0] = np.nan
        same(dlnb.bincount(values, weights), np.bincount(values, weights))


@pytest.mark.parametrize(
    ("shape", "dim", "top"),
    [(9_000, None, 9), (3_000_001, None, 9), (3_000_001, None, 10**5), ((900, 2000), 1, 9), ((600_000, 2), 0, 9)],
)
def test_float_sums_have_the_same_bits_for_any_threads_and_before_the_compile(
    shape, dim, top, rng, threads, monkeypatch
):
    values, weights = rng.integers(0, top, shape), rng.standard_normal(shape) * 10.0 ** rng.integers(-8, 8, shape)
    jit.loop(jit.LARGE, "rows", values.dtype, weights.dtype)
    first = dlnb.bincount(values, weights, dim=dim)
    np.testing.assert_allclose(first, expected(values, weights, dim=dim), rtol=1e-7)
    for count in (1, 2, 3, 7):
        threads(count)
        same(dlnb.bincount(values, weights, dim=dim), first)
    monkeypatch.setattr(jit, "loop", lambda *_: None)
    same(dlnb.bincount(values, weights, dim=dim), first)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_out_is_added_to_and_sets_the_size(kind):
    out = kind([10, 0, 0, 0])
    assert dlnb.bincount(kind([0, 2, 2]), out=out) is out
    dlnb.bincount(kind([-1, 3, 4]), out=out, out_of_range="drop")
    same(out, np.array([11, 0, 2, 1]))
    table = kind(np.ones((3, 4)))
    dlnb.bincount(kind([[0, 2], [2, 2]]), kind(np.full((2, 2), 0.1, np.float32)), dim=0, out=table[:, ::2])
    tenth = float(np.float32(0.1))
    same(table, np.array([[1 + tenth, 1, 1, 1], [1, 1, 1, 1], [1 + tenth, 1, 1 + 2 * tenth, 1]]))
    own = kind([0, 0, 1])
    same(dlnb.bincount(own, out=own), np.array([2, 1, 1]))


@pytest.mark.parametrize("layout", [*LAYOUTS, lambda array: array.astype("Q")])
def test_a_tensor_beside_an_array(layout):
    values, other = torch.tensor([[0, 2]]), layout(np.array([[1, 2]]))
    same(dlnb.bincount(values, other), np.array([1, 0, 2]))
    same(dlnb.bincount(values, other, out=torch.zeros(3, dtype=torch.long)), np.array([1, 0, 2]))
    assert dlnb.confusion_matrix(other, values).nonzero().tolist() == [[1, 0], [2, 2]]
