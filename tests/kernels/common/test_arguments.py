import numpy as np
import pytest
import torch

import dlnb
from tests.support.counting import COUNTS, same

WRONG = [
    ("int8", -1, "is -1, but bins start at 0"),
    ("int64", -(2**63), "is -9223372036854775808, but"),
    ("float32", 2.5, "is 2.5, which is not a whole number"),
    ("float64", float("nan"), "is nan, which"),
    ("float16", float("inf"), "is inf, which"),
    ("float64", -3, "is -3.0, but bins start at 0"),
]


@pytest.mark.slow
@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(("dtype", "value", "words"), WRONG)
def test_the_first_wrong_value_is_named_and_out_is_untouched(dtype, value, words, count):
    values = np.asfortranarray((np.arange(2 * count).reshape(2, count) % 5).astype(dtype))
    values[0, count - 2] = values[1, 0] = value
    for options in ({}, {"dim": 0}, {"dim": 1}, {"size": 9}, {"weights": np.ones(values.shape)}):
        with pytest.raises(ValueError, match=rf"input\[0, {count - 2}\] {words}") as caught:
            dlnb.bincount(values, **options)
        assert isinstance(caught.value, dlnb.Error)
    for kind in (np.array, torch.tensor):
        out = kind([7] * 5)
        with pytest.raises(ValueError, match=words):
            dlnb.bincount(kind(values), out=out)
        same(out, np.full(5, 7))


def test_drop_skips_what_is_outside_but_not_a_fraction_inside_or_nan():
    same(dlnb.bincount([-0.5, 1, np.inf, -np.inf, 1e30, 3.5], size=3, out_of_range="drop"), np.array([0, 1, 0]))
    same(dlnb.bincount(np.array([2**64 - 1, 1], np.uint64), size=2, out_of_range="drop"), np.array([0, 1]))
    for value in (1.5, np.nan):
        with pytest.raises(ValueError, match=rf"input\[1\] is {value}"):
            dlnb.bincount([-1, value], size=3, out_of_range="drop")


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(
    ("dtype", "value"), [("int64", 2**63 - 1), ("int64", 2**40), ("uint64", 2**64 - 1), ("float64", 1e30)]
)
def test_a_value_that_needs_absurd_memory(dtype, value, count):
    values = np.zeros(count, dtype)
    values[count - 2] = value
    for options in ({}, {"out_of_range": "drop"}, {"dim": 0}, {"weights": np.ones(count)}):
        with pytest.raises(
            ValueError, match=rf"would take .* free. input\[{count - 2}\] is {str(value).replace('+', '.')}"
        ):
            dlnb.bincount(values, **options)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_integer_sums_that_leave_int64(kind):
    with pytest.raises(OverflowError, match=r"result\[1\] is about 9.22e\+18"):
        dlnb.bincount(kind([1, 1]), kind([2**62, 2**62]))
    with pytest.raises(OverflowError, match=r"result\[0\]"):
        dlnb.bincount(kind([0]), kind(np.array([2**63], np.uint64)))
    same(dlnb.bincount(kind([0, 0, 0]), kind([2**62, 2**62, -1])), np.array([2**63 - 1]))
    out = kind([2**62])
    with pytest.raises(OverflowError):
        dlnb.bincount(kind([0]), kind([2**62]), out=out)
    same(out, np.array([2**62]))


PAIR, TENSOR = [0, 1], torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("args", "options", "error", "words"),
    [
        ([PAIR], {"size": 2**62}, ValueError, "`size` is 4,611"),
        ([PAIR], {"minlength": 10**14}, ValueError, "would take 800 TB.*`minlength` is"),
        ([np.zeros((10**6, 1), int)], {"size": 10**7, "dim": 1}, ValueError, "would take 80 TB"),
        ([PAIR], {"size": -1}, ValueError, "`size` must be a whole number, 0 or more; got -1"),
        ([PAIR], {"size": 2.5}, ValueError, "`size` must be a whole number"),
        ([PAIR], {"size": TENSOR}, TypeError, "`size` must be a whole number"),
        ([PAIR], {"dim": True}, TypeError, "`dim` must be a whole number"),
        ([PAIR], {"size": 2, "minlength": 3}, ValueError, "exactly 2 bins"),
        ([PAIR, 3], {"size": 3}, ValueError, "Keep one"),
        ([PAIR], {"out_of_range": "dorp"}, ValueError, "Did you mean drop"),
        ([PAIR], {"dim": 1}, ValueError, "no such axis"),
        ([PAIR, [1.0]], {}, ValueError, r"`weights` has the shape \(1,\)"),
        ([TENSOR, torch.ones(2, 1)], {}, ValueError, "one weight for each value"),
        ([["cat", "dog"]], {}, TypeError, "np.unique"),
        ([[2**70]], {}, TypeError, "beyond 64 bits"),
        ([[[1], [1, 2]]], {}, TypeError, "Join its parts"),
        ([iter(PAIR)], {}, TypeError, "got a list_iterator"),
        ([PAIR, [1j, 2j]], {}, TypeError, "real and imaginary"),
        ([TENSOR, TENSOR * 1j], {}, TypeError, "real and imaginary"),
        ([TENSOR.to_sparse()], {}, TypeError, "dense"),
        ([PAIR, torch.ones(2, requires_grad=True)], {}, TypeError, "Make `input` a tensor"),
        ([TENSOR, torch.ones(2, device="meta")], {}, ValueError, "is on meta"),
        ([PAIR], {"out": np.zeros(2)}, TypeError, "must be int64"),
        ([TENSOR, torch.ones(2)], {"out": TENSOR.clone()}, TypeError, "float32 or float64"),
        ([PAIR], {"out": TENSOR}, TypeError, "must be a NumPy array"),
        ([TENSOR], {"out": np.zeros(2, int)}, TypeError, "must be a tensor"),
        ([PAIR], {"out": np.zeros((1, 2), int)}, ValueError, r"the result has \(bins\)"),
        ([PAIR], {"out": np.zeros(2, int), "size": 3}, ValueError, r"the result has \(3\)"),
        ([PAIR], {"out": np.zeros(2, int), "minlength": 3}, ValueError, "`out` has 2 bins"),
        ([PAIR], {"out": np.broadcast_to(0, 2)}, ValueError, "read-only"),
    ],
)
def test_a_bad_call_names_its_cause(args, options, error, words):
    with pytest.raises(error, match=words) as caught:
        dlnb.bincount(*args, **options)
    assert isinstance(caught.value, dlnb.Error)
