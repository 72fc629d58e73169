import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

import dlnb
from tests.support.counting import COUNTS, expected_matrix, same


def test_it_matches_scikit_learn_and_returns_the_kind_it_was_given():
    target, predicted = torch.randint(4, (2, 200))
    wanted = confusion_matrix(target, predicted)
    for args, kind in [
        ((target, predicted), torch.Tensor),
        ((target.tolist(), predicted), torch.Tensor),
        ((target.numpy(), predicted.tolist()), np.ndarray),
    ]:
        result = dlnb.confusion_matrix(*args)
        assert isinstance(result, kind)
        same(result, wanted)
    same(dlnb.confusion_matrix([True, False], [True, True]), np.array([[0, 1], [0, 1]]))
    same(dlnb.confusion_matrix([], []), np.zeros((0, 0), np.int64))
    same(dlnb.confusion_matrix([-100], [np.nan], 1), np.zeros((1, 1), np.int64))


@given(st.data())
def test_any_types_layouts_and_ignored_targets(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    shape, top = (2, data.draw(st.sampled_from(COUNTS)) // 2), data.draw(st.sampled_from([1, 3, 100]))
    target = rng.integers(0, top, shape).astype(data.draw(st.sampled_from(["int8", "int64", ">i4", "float32"])))
    predicted = rng.integers(0, top, shape).astype(data.draw(st.sampled_from(["uint8", "int64", "float64"])))
    if data.draw(st.booleans()):
        predicted[1, -3] = 120
    if data.draw(st.booleans()):
        ignored = rng.random(shape) < 0.3
        target[ignored], predicted[ignored] = -100, 250
    if data.draw(st.booleans()):
        target = np.asfortranarray(target)
    classes = data.draw(st.sampled_from([None, 130]))
    same(dlnb.confusion_matrix(target, predicted, classes), expected_matrix(target, predicted, classes))


@pytest.mark.parametrize("count", COUNTS)
def test_a_wrong_class_is_named(count):
    zeros, place = np.zeros(count, np.int64), count - 2
    for value, classes, words in [(-1, None, "start at 0"), (3, 3, "`classes` is 3"), (10**9, None, "unique")]:
        wrong = zeros.copy()
        wrong[place] = value
        with pytest.raises(ValueError, match=rf"target\[{place}\] is {value}.*{words}"):
            dlnb.confusion_matrix(wrong, zeros, classes)
        with pytest.raises(ValueError, match=rf"predicted\[{place}\] is {value}.*{words}"):
            dlnb.confusion_matrix(zeros, wrong, classes)


def test_bad_calls():
    with pytest.raises(ValueError, match="argmax"):
        dlnb.confusion_matrix(torch.zeros(4), torch.zeros(4, 3))
    with pytest.raises(ValueError, match=r"predicted\[0\] is -100"):
        dlnb.confusion_matrix([1], [-100])
    with pytest.raises(ValueError, match="`classes` is 10,000,000"):
        dlnb.confusion_matrix([1], [1], 10**7)
    with pytest.raises(TypeError, match="`classes` must be a whole number"):
        dlnb.confusion_matrix([1], [1], ["cat", "dog"])


@pytest.mark.parametrize("count", [400_000, 4_000_000])
@pytest.mark.parametrize("dtype", ["uint8", "int64", ">i4"])
def test_no_temporary_is_as_large_as_the_input(dtype, count):
    target = (np.arange(count) % 10).astype(dtype)
    wanted = dlnb.confusion_matrix(np.tile(target, 2), np.tile(target, 2)) // 2  # Compiles.
    tracemalloc.start()
    result = dlnb.confusion_matrix(target, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    same(result, wanted)
    assert peak < target.nbytes / 2
