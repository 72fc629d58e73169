"""On a GPU if there is one. Otherwise the same code runs on CPU tensors, in Triton's interpreter."""

import os
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlnb
from dlnb.core.errors import Notice
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.cuda import count, self_test
from tests.support.counting import INTEGERS, expected, expected_matrix, in_new_python, same

pytest.importorskip("triton")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
on_a_card = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs cuda:0")
TYPES = [getattr(torch, name) for name in (*INTEGERS, "bool", "float16", "bfloat16", "float32", "float64")]


def put(array):
    return None if array is None else torch.as_tensor(array).to(DEVICE)


@pytest.fixture(params=["triton", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setattr(self_test, "_broken", {DEVICE} if request.param == "torch" else set())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_as_values_weights_and_classes(dtype, backend):
    numbers = torch.randint(2 if dtype == torch.bool else 100, (2500,))
    typed, others = put(numbers.to(dtype)), torch.randint(5, (2500,))
    same(count.bincount(typed, None, Bins(), None), expected(numbers))
    sums = expected(others, numbers.double() if dtype.is_floating_point else numbers)
    same(count.bincount(put(others), typed, Bins(), None), sums)
    same(count.confusion_matrix(typed, put(others), None), expected_matrix(numbers, others))


@given(st.data())
def test_any_shape_strides_and_options(backend, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    shape = data.draw(st.lists(st.integers(0, 2), max_size=2))
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.sampled_from([1, 50, 1024, 9001])))
    drop, top = data.draw(st.booleans()), data.draw(st.sampled_from([1, 32, 33, 1024, 5000]))
    values = rng.integers(-2 * drop, top, shape).astype(data.draw(st.sampled_from(["int64", "float32"])))
    weights = data.draw(st.sampled_from([None, rng.integers(-9, 9, shape), rng.integers(-9, 9, shape) / 4]))
    options = data.draw(st.sampled_from([{}, {"minlength": 7}, {"size": top // 2 if drop else top}]))
    dim = data.draw(st.sampled_from([None, *range(len(shape))]))
    layouts = st.sampled_from([put, lambda a: put(np.asfortranarray(a)), lambda a: put(a.repeat(2, -1))[..., ::2]])
    laid = [None if array is None else data.draw(layouts)(array) for array in (values, weights)]
    result = count.bincount(*laid, Bins(**options, drop=drop), dim)
    same(result, expected(values, weights, **options, dim=dim))
    assert result.is_contiguous() and result.storage_offset() == 0


@pytest.mark.parametrize("size", [8, 10**5])
def test_equal_values(size, backend):
    values = np.r_[-1, np.full(20_000, 7)]
    for weights in (None, np.full(len(values), 2**40 + 1)):
        same(
            count.bincount(put(values), put(weights), Bins(size=size, drop=True), None),
            expected(values, weights, size=size),
        )


@pytest.mark.parametrize("classes", [None, 6, 40])
def test_ignored_targets(classes, backend):
    target, predicted = np.random.default_rng(0).integers(0, 5, (2, 3, 1500))
    target[1], predicted[1] = -100, 10**12
    same(count.confusion_matrix(put(target), put(predicted), classes), expected_matrix(target, predicted, classes))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int8", -1),
        ("int64", 2**63 - 1),
        ("int64", 2**40),
        ("uint64", 2**64 - 1),
        *(("float32", x) for x in (0.5, -0.5, np.nan, np.inf, 1e30)),
    ],
)
@pytest.mark.parametrize("bins", [Bins(), Bins(size=3), Bins(size=3000), Bins(drop=True), Bins(size=3, drop=True)])
def test_it_refuses_and_drops_what_the_cpu_does(dtype, value, bins, backend):
    values = np.ones(2000, dtype)
    values[1500] = value

    def outcome(call):
        try:
            return call().tolist()
        except dlnb.Error as error:
            return re.sub("with .* free", "", str(error))

    on_cpu = outcome(lambda: dlnb.bincount(values, size=bins.size, out_of_range="drop" if bins.drop else "raise"))
    assert outcome(lambda: count.bincount(put(values), None, bins, None)) == on_cpu
    if not bins.drop and bins.size != 3000:
        on_cpu = outcome(lambda: dlnb.confusion_matrix(np.ones(2000), values, bins.size))
        assert outcome(lambda: count.confusion_matrix(put(np.ones(2000)), put(values), bins.size)) == on_cpu


def test_integer_sums_that_leave_int64(backend):
    with pytest.raises(OverflowError, match=r"result\[1\]"):
        count.bincount(put([1, 1]), put([2**62, 2**62]), Bins(), None)


@pytest.mark.parametrize("fault", ["differs", "fails"])
def test_kernels_that_differ_or_fail_are_replaced_with_one_warning(fault, monkeypatch):
    from dlnb.kernels.cuda import triton_launch

    def faulty(job, size):
        table, flag = real(job, size)
        if fault == "fails":
            raise RuntimeError("ptxas failed")
        return table + (size > 1000), flag

    real = triton_launch.count
    monkeypatch.setattr(triton_launch, "count", faulty)
    monkeypatch.setattr(self_test, "_broken", set())
    monkeypatch.setattr(self_test, "_checked", set())
    with pytest.warns(Notice, match="differ from torch's" if fault == "differs" else "ptxas failed") as caught:
        for _ in range(2):
            same(count.bincount(put([2, 0, 2]), None, Bins(), None), np.array([1, 0, 2]))
    assert sum(issubclass(each.category, Notice) for each in caught) == 1  # Triton's interpreter may warn too.


def test_with_a_size_and_drop_no_value_is_read_back(backend, monkeypatch):
    values, bins = put(torch.randint(-1, 9, (3000,))), Bins(size=5, drop=True)
    for weights in (None, values):
        wanted = count.bincount(values, weights, bins, None)
        with monkeypatch.context() as patch:
            for name in ("item", "tolist", "numpy", "__bool__", "__int__", "nonzero"):
                patch.setattr(torch.Tensor, name, lambda *_, **__: pytest.fail("It waited for the device."))
            result = count.bincount(values, weights, bins, None)
        assert torch.equal(result, wanted)


@on_a_card
@pytest.mark.parametrize("warm", [False, True])
def test_a_cuda_graph_captures_it(warm, monkeypatch):
    monkeypatch.setattr(self_test, "_checked", set())
    values, graph = put(torch.zeros(5000, dtype=torch.long)), torch.cuda.CUDAGraph()
    if warm:
        dlnb.bincount(values, size=9, out_of_range="drop")
    with torch.cuda.graph(graph):
        result = dlnb.bincount(values, size=9, out_of_range="drop")
    for _ in range(2):
        values.random_(-1, 12)
        graph.replay()
        same(result, expected(values.cpu(), size=9))


@on_a_card
def test_the_public_calls_on_a_card():
    values, weights = put(torch.randint(50_000, (10**7,))), put(torch.rand(10**7)).requires_grad_()
    result = dlnb.bincount(values, weights)
    assert result.device == DEVICE
    torch.testing.assert_close(result, torch.bincount(values, weights.detach().double()).float())
    result.square().sum().backward()
    torch.testing.assert_close(weights.grad, 2 * result.detach()[values])
    same(dlnb.bincount(put(torch.ones(1, dtype=torch.uint8)).expand(2**32 + 5)), np.array([0, 2**32 + 5]))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_kernels_compile(capability, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = in_new_python(f"from tests.support.triton_build import build; build({capability})", env=env)
    assert set(built.split()) == {"few", "length", "many"}
