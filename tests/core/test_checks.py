import numpy as np
import pytest

from dlnb.core.checks import whole, whole_or_none


@pytest.mark.parametrize("value", [20, 20.0, 2e1, np.uint8(20), np.float32(20), np.array(20)])
def test_a_whole_number_of_any_type_becomes_an_int(value):
    assert [(type(each), each) for each in (whole("n", value), whole_or_none("n", value))] == [(int, 20)] * 2


@pytest.mark.parametrize("value", [0, -1, 2.5, float("inf"), float("nan")])
def test_other_numbers_are_refused(value):
    with pytest.raises(ValueError, match="`n` must be a whole number, 1 or more"):
        whole("n", value)


@pytest.mark.parametrize("value", [True, "2", None, [2]])
def test_other_types_are_refused(value):
    with pytest.raises(TypeError, match="`n` must be a whole number"):
        whole("n", value)
