import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import dlnb
import dlnb.kernels.dispatch.torch_ops
from tests.support.counting import expected, in_new_python, same


def plain(values, weights, size):
    """Along the last axis, dropping what is outside."""
    return ((values[..., None] == torch.arange(size)) * weights[..., None]).sum(-2)


@pytest.mark.parametrize("dtype", [None, torch.int32, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("options", [(), (9, None, 0), (0, 3, -1, "drop"), (0, 7)])
def test_opcheck(dtype, options):
    weights = dtype and (4 * torch.rand(3, 5)).to(dtype).requires_grad_(dtype.is_floating_point)
    results = torch.library.opcheck(torch.ops.dlnb.bincount, (torch.randint(6, (3, 5)), weights, *options))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("classes", [None, 5])
def test_opcheck_of_the_confusion_matrix(classes):
    results = torch.library.opcheck(torch.ops.dlnb.confusion_matrix, (*torch.randint(4, (2, 9)), classes))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("options", [{}, {"dim": 0}, {"dim": -1, "size": 3}, {"size": 0}])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_gradients_match_finite_differences(options, dtype):
    values, weights = torch.randint(-1, 5, (3, 4)).to(dtype), torch.rand(3, 4, dtype=torch.float64, requires_grad=True)

    def squared(weights):
        return torch.cat([dlnb.bincount(values, weights, out_of_range="drop", **options).flatten() ** 2, weights[0]])

    assert torch.autograd.gradcheck(squared, weights, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(squared, weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradients_through_out_and_of_a_parameter(dtype):
    values, weights = torch.randint(4, (20,)), nn.Parameter(torch.rand(20).to(dtype))
    scale = torch.arange(4.0)
    (dlnb.bincount(values, weights, out=torch.ones(4)) * scale).sum().backward()
    assert_close(weights.grad, scale[values].to(dtype))


def test_torch_func_and_forward_mode():
    values, weights = torch.randint(4, (5, 8)), torch.rand(5, 8)
    ours, theirs = (lambda w, v: dlnb.bincount(v, w, size=4).pow(3).sum()), (lambda w, v: plain(v, w, 4).pow(3).sum())
    for transform in (torch.func.grad, torch.func.jacfwd, torch.func.hessian):
        assert_close(torch.vmap(transform(ours))(weights, values), torch.vmap(transform(theirs))(weights, values))
    with forward_ad.dual_level():
        result = dlnb.bincount(values[0], forward_ad.make_dual(weights[0], weights[1]), size=4)
        assert_close(forward_ad.unpack_dual(result).tangent, plain(values[0], weights[1], 4))


def test_vmap():
    values, weights = torch.randint(6, (4, 3, 7)), torch.rand(4, 3, 7, dtype=torch.float64).round(decimals=0)
    same(torch.vmap(dlnb.bincount)(values), expected(values.flatten(1), dim=1))
    same(torch.vmap(torch.vmap(dlnb.bincount))(values, weights), expected(values, weights, dim=2))
    same(torch.vmap(dlnb.bincount)(values[0, 0]), expected(values[0, 0, :, None], dim=1))
    along = torch.vmap(lambda v, w: dlnb.bincount(v, w, size=8, dim=0), in_dims=(2, None))
    moved = values.movedim(2, 0)
    same(along(values, weights[..., 0]), expected(moved, weights[..., 0].expand_as(moved), size=8, dim=1))
    same(
        torch.vmap(lambda w: dlnb.bincount(values[0, 0], w))(weights[0]),
        expected(values[0, :1].expand(3, 7), weights[0], dim=1),
    )
    matrices = torch.vmap(lambda t, p: dlnb.confusion_matrix(t, p, 6))(values[0], values[1])
    assert_close(matrices, torch.stack([dlnb.confusion_matrix(t, p, 6) for t, p in zip(*values[:2], strict=True)]))


@pytest.mark.slow
def test_it_compiles_in_a_full_graph_as_the_first_thing_that_a_program_does():
    code = """
    import torch, dlnb

    @torch.compile(fullgraph=True)
    def load(values, weights):
        return dlnb.bincount(values, size=4), dlnb.bincount(values, weights, size=4) * 2

    values, weights = torch.tensor([0, 2, 2]), torch.ones(3, requires_grad=True)
    counts, sums = load(values, weights)
    sums[2].backward()
    print(counts, sums.detach(), weights.grad)
    """
    assert in_new_python(code) == "tensor([1, 0, 2, 0]) tensor([2., 0., 4., 0.]) tensor([0., 2., 2.])"


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_calls_with_every_option(dynamic):
    def work(values, weights, out):
        dlnb.bincount(values, out=out, out_of_range="drop")
        rows = dlnb.bincount(values, weights, size=values.shape[1], dim=-1, out_of_range="drop")
        return rows, dlnb.bincount(values, 9), dlnb.confusion_matrix(values[0], values[1], 9)

    torch._dynamo.reset()
    compiled = torch.compile(work, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for width in (5, 7):
        args, outs = (torch.randint(9, (2, width)), torch.rand(2, width).half()), torch.zeros(2, 3, dtype=torch.long)
        assert_close(compiled(*args, outs[0]), work(*args, outs[1]))
        assert_close(outs[0], outs[1])


class Counter(nn.Module):
    def forward(self, values):
        return dlnb.bincount(values, size=4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "record",
    [
        lambda sample: torch.export.export(Counter(), (sample,)).module(),
        lambda sample: make_fx(Counter())(sample),
        *[lambda sample: torch.jit.trace(Counter(), sample)] * hasattr(torch.jit, "trace"),
        lambda sample: torch.compile(lambda values: dlnb.bincount(values, minlength=4), backend="aot_eager"),
    ],
)
def test_a_recording_counts_new_values_and_not_its_sample(record):
    assert record(torch.tensor([0, 0, 0]))(torch.tensor([3, 1, 3])).tolist() == [0, 1, 0, 2]


def test_a_meta_tensor_gives_the_shape():
    result = dlnb.bincount(torch.zeros(2, 9, device="meta"), size=4, dim=1)
    assert (result.shape, result.dtype, result.device.type) == ((2, 4), torch.int64, "meta")


def test_a_plain_call_bypasses_the_operator():
    def names(weights):
        with torch.profiler.profile() as profile:
            dlnb.bincount(torch.tensor([1]), weights)
        return [event.name for event in profile.events()]

    assert "dlnb::bincount" in names(torch.ones(1, requires_grad=True))
    assert "dlnb::bincount" not in names(torch.ones(1))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev])
def test_derivatives_under_compile(transform):
    values, weights = torch.tensor([0, 1, 1, 7]), torch.rand(4)
    derive = transform(lambda weights: dlnb.bincount(values, weights, size=2, out_of_range="drop"))
    found = torch.compile(derive, backend="aot_eager", fullgraph=True)(weights)
    assert found.tolist() == [[1, 0, 0, 0], [0, 1, 1, 0]]


def test_confusion_matrices_under_vmap():
    target, predicted = torch.tensor([[0, 1], [2, 2]]), torch.tensor([1, 0])
    found = torch.vmap(dlnb.confusion_matrix, (0, None))(target, predicted)
    assert found.tolist() == [[[0, 1, 0], [1, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 0], [1, 1, 0]]]
