"""`GPipe`, `balance` and `skip`, with torchgpipe itself and the plain model as oracles."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.utils.checkpoint
import torchgpipe
import torchgpipe.skip
from torch import nn

import dlnb.pipeline
from dlnb.pipeline import GPipe
from dlnb.pipeline.balance import balance_by_size, balance_by_time
from tests.support.plain import Apply, assert_same, assert_trains_like_the_plain_loop, batches, every_layout, mlp

X = batches(11)[0][0]
CPUS = ["cpu"] * 4
every_checkpoint = pytest.mark.parametrize("checkpoint", ["always", "except_last", "never"])
both = pytest.mark.parametrize("library", [dlnb.pipeline, torchgpipe], ids=["dlnb", "torchgpipe"])


def outcome(model, x=X):
    x = x.clone().requires_grad_()
    output = model(x)
    output.square().sum().backward()
    return output, x.grad, [weight.grad for weight in model.parameters()], list(model.buffers())


@every_checkpoint
@pytest.mark.parametrize("chunks", [1, 4, 20])
def test_shared_weights_tuples_and_work_in_place_equal_the_plain_model(checkpoint, chunks):
    fork, merge = Apply(lambda x: (x.clone(), x.sin())), Apply(lambda pair: pair[0].mul_(2) + pair[1])
    model = mlp(nn.Linear(8, 8), nn.ReLU(inplace=True), Apply(torch.clone), fork, merge)
    model[2].weight = model[7].weight
    expected = outcome(copy.deepcopy(model))
    assert_same(outcome(GPipe(model, [3, 3, 4], devices=CPUS, chunks=chunks, checkpoint=checkpoint)), expected)


@every_checkpoint
def test_the_weights_get_gradients_when_the_input_needs_none_and_dropout_repeats(checkpoint):
    def gradients(checkpoint):
        torch.manual_seed(1)
        model = GPipe(mlp(nn.Dropout(0.5), nn.Dropout(0.5)), [3, 4], devices=CPUS, chunks=3, checkpoint=checkpoint)
        model(X).sum().backward()
        return [weight.grad for weight in model.parameters()]

    assert_same(gradients(checkpoint), gradients("never"))


@every_checkpoint
def test_batchnorm_is_torchgpipes_but_for_its_second_update(checkpoint):
    model = mlp(nn.BatchNorm1d(8))
    theirs = torchgpipe.GPipe(copy.deepcopy(model), [3, 3], devices=CPUS, chunks=3, checkpoint="never")
    assert_same(outcome(GPipe(model, [3, 3], devices=CPUS, chunks=3, checkpoint=checkpoint)), outcome(theirs))


@every_checkpoint
def test_deferred_batchnorm_has_the_whole_batchs_statistics(checkpoint):
    model = mlp(nn.BatchNorm1d(8))
    expected = outcome(copy.deepcopy(model))[3]
    piped = GPipe(model, [3, 3], devices=CPUS, chunks=3, checkpoint=checkpoint, deferred_batch_norm=True)
    assert_same(outcome(piped)[3], expected)


@both
def test_attributes_and_keys(library):
    layers = OrderedDict(a=nn.Linear(6, 2), b=nn.Tanh(), c=nn.Linear(2, 2))
    model = library.GPipe(nn.Sequential(layers), iter([2, 1]), devices=CPUS, chunks=4.0)
    assert (model.balance, model.devices, model.chunks) == ([2, 1], [torch.device("cpu")] * 2, 4)
    assert (model.checkpoint, len(model), len(model.partitions)) == ("except_last", 3, 2)
    assert [*model] == [*layers.values()] and model[-1] is layers["c"]
    assert list(model.state_dict())[::2] == ["partitions.0.a.weight", "partitions.1.c.weight"]
    assert model.to(torch.float64)(X).dtype == torch.float64
    assert library.GPipe(nn.Sequential(), [])(X) is X


@both
@pytest.mark.parametrize(
    ("kind", "misuse"),
    [
        (TypeError, lambda make: make(nn.Linear(1, 1), [1], devices=CPUS)),
        (ValueError, lambda make: make(mlp(), devices=CPUS)),
        (ValueError, lambda make: make(mlp(), [2, 2], devices=CPUS)),
        (ValueError, lambda make: make(mlp(), [5, 0], devices=CPUS)),
        (ValueError, lambda make: make(mlp(), [5], devices=CPUS, chunks=0)),
        (ValueError, lambda make: make(mlp(), [5], devices=CPUS, checkpoint="often")),
        (IndexError, lambda make: make(mlp(), [2, 3], devices=["cpu"])),
        (IndexError, lambda make: make(mlp(), [5], devices=CPUS)[5]),
        (TypeError, lambda make: make(mlp(), [5], devices=CPUS)("text")),
        (TypeError, lambda make: make(mlp(), [5], devices=CPUS).cpu()),
        (TypeError, lambda make: make(mlp(), [5], devices=CPUS).cuda()),
        (TypeError, lambda make: make(mlp(), [5], devices=CPUS).to("cpu")),
        (TypeError, lambda make: make(mlp(), [5], devices=CPUS).to(X)),
        (ZeroDivisionError, lambda make: make(mlp(Apply(lambda _: 1 / 0)), [2, 4], devices=CPUS, chunks=4)(X)),
    ],
)
def test_errors(library, kind, misuse):
    with pytest.raises(kind):
        misuse(library.GPipe)


@both
def test_layers_can_tell_the_passes_apart(library):
    seen = []
    watch = Apply(lambda x: (seen.append((library.is_checkpointing(), library.is_recomputing())), x)[1])
    model = library.GPipe(mlp(watch), [2, 4], devices=CPUS, chunks=2)
    model(X).sum().backward()
    model.eval()(X)
    with torch.no_grad():
        assert not model.train()(X).requires_grad
    assert seen[:5] == [(True, False), (False, False), (False, True), (False, False), (False, False)]


def skipping(skip):
    @skip.skippable(stash=["far"])
    class Send(nn.Module):
        def forward(self, x):
            yield skip.stash("far", x.sin())
            return x

    @skip.skippable(pop=["far"])
    class Receive(nn.Module):
        def forward(self, x):
            return x * (yield skip.pop("far"))

    return Send, Receive


def with_skips(skip=dlnb.pipeline.skip):
    (send, receive), outer, inner = skipping(skip), skip.Namespace(), skip.Namespace()
    layers = send().isolate(outer), nn.Tanh(), send().isolate(inner, only=["far"]), nn.Softplus()
    return mlp(*layers, receive().isolate(inner), receive().isolate(outer))


@every_checkpoint
def test_skips_cross_stages_and_work_without_a_pipeline(checkpoint):
    expected = outcome(with_skips(torchgpipe.skip))
    assert_same(outcome(with_skips()), expected)
    assert_same(outcome(GPipe(with_skips(), [3, 2, 2, 4], devices=CPUS, chunks=3, checkpoint=checkpoint)), expected)


@every_layout
def test_fit_takes_skippable_layers(layout):
    assert_trains_like_the_plain_loop(with_skips(), batches(), **layout)


@both
def test_skips_that_do_not_pair_up(library):
    skip = library.skip
    send, receive = skipping(skip)
    for layers in ([send], [receive], [send, receive, receive], [send, send, receive], [receive, send]):
        with pytest.raises(TypeError, match="far"):
            library.GPipe(nn.Sequential(*(layer() for layer in layers)), [len(layers)], devices=CPUS)
    for layer in (skip.skippable()(send.module_cls), skip.skippable(stash=["x"])(nn.Tanh), receive):
        with pytest.raises(RuntimeError):
            layer().isolate(skip.Namespace())(X)


def test_balance_by_time_follows_the_clock_and_leaves_the_model(monkeypatch):
    class Clock:
        now = 0.0
        perf_counter = classmethod(lambda cls: cls.now)
        thread_time = staticmethod(lambda: 0.0)

    layers = [Apply(lambda x, n=n: (setattr(Clock, "now", Clock.now + n), x)[1]) for n in (1, 2, 3, 4, 5, 6)]
    model = nn.Sequential(*layers, nn.BatchNorm1d(6).double())
    before = copy.deepcopy(model)
    monkeypatch.setattr(dlnb.pipeline.balance, "time", Clock)
    assert balance_by_time(2, model, X, device="cpu") == [4, 3]
    assert_same(model, before, 0)
    assert model[-1].weight.grad is None
    for partitions in (0, 8):
        with pytest.raises(ValueError, match="from 1 to the number of layers"):
            balance_by_time(partitions, model, X)


def test_balance_by_size_weighs_activations_against_weights():
    widen, narrow = Apply(lambda x: x.repeat(1, 50)), Apply(lambda x: x[:, :6].clone())
    model = nn.Sequential(widen, narrow, nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)).double()
    assert balance_by_size(2, model, X, param_scale=0, device="cpu") == [1, 4]
    assert balance_by_size(2, model, X, param_scale=1e6, device="cpu")[0] > 2


def test_a_hook_that_draws_random_numbers_is_recomputed_with_the_same_ones():
    layer = nn.Linear(6, 6, bias=False).double()
    layer.register_forward_hook(lambda _, __, output: nn.functional.dropout(output))
    output = GPipe(nn.Sequential(layer), [1], devices=["cpu"], checkpoint="always")(X)
    output.sum().backward()
    assert_same(layer.weight.grad, 2 * (output != 0).double().T @ X)


@every_checkpoint
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_checkpoints_its_own_dropout_gets_the_gradients_of_its_masks(checkpoint, reentrant):
    def layer(x):
        if not torch.is_grad_enabled():
            return torch.dropout(x, 0.5, True)
        return torch.utils.checkpoint.checkpoint(lambda x: torch.dropout(x, 0.5, True), x, use_reentrant=reentrant)

    norm, x = nn.BatchNorm1d(6, momentum=1).double().eval(), X.clone().requires_grad_()
    counter = nn.BatchNorm1d(6).double()
    counter.register_forward_hook(lambda _, inputs, __: inputs[0])
    model = nn.Sequential(counter, Apply(layer), norm, Apply(layer))
    output = GPipe(model, [2, 2], devices=CPUS, chunks=2, checkpoint=checkpoint)(x)
    output.sum().backward()
    assert_same(x.grad, output.detach() / X)
    assert counter.num_batches_tracked == 2


@both
def test_a_hook_on_a_partition_fires_and_checkpoint_is_read_as_a_string(library):
    class Never:
        def __str__(self):
            return "never"

    model, rows = library.GPipe(mlp(), [2, 3], devices=CPUS, chunks=2, checkpoint=Never()), []
    model.partitions[1].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    model(X)
    assert (rows, model.checkpoint) == ([6, 5], "never")


class Slope(nn.Linear):
    def forward(self, x):
        y = super().forward(x).tanh()
        return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [lambda: Slope(8, 8), lambda: torch.jit.script(nn.Linear(8, 8))])
def test_a_partition_that_cannot_be_recomputed_keeps_its_activations(make):
    torch.manual_seed(0)
    expected = outcome(mlp(make()))
    torch.manual_seed(0)
    assert_same(outcome(GPipe(mlp(make()), [2, 4], devices=CPUS, chunks=3, checkpoint="always")), expected)


def test_autograd_grad_works_through_recomputed_stages():
    model = GPipe(mlp(), [2, 3], devices=CPUS, chunks=3, checkpoint="always")
    assert_same(list(torch.autograd.grad(model(X).square().sum(), list(model.parameters()))), outcome(mlp())[2])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("earlier_calls", [0, 1, 3])
def test_a_torchscript_function_is_recomputed(earlier_calls):
    unit = torch.jit.CompilationUnit(
        "def gelu(x):\n    return x * 0.5 * (1 + torch.tanh(0.8 * x * (1 + 0.04 * x * x)))\n"
    )
    x = batches(8)[0][0]
    for _ in range(earlier_calls):
        unit.gelu(x.clone().requires_grad_())
    model, reference = (mlp(Apply(lambda x: unit.gelu(x))) for _ in range(2))
    piped = GPipe(model, [3, 3], devices=["cpu"] * 2, chunks=2, checkpoint="always")
    for each in (piped, piped, reference, reference):
        each(x).square().sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
