"""Whatever a model's forward does between and inside its layers, it trains in stages as in the plain loop."""

import copy
import itertools
import random
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.utils.checkpoint import checkpoint

import dlnb
from dlnb.core.errors import Notice
from tests.support import fake_devices
from tests.support.plain import Apply, assert_same, batches, fit, mlp, sgd
from tests.support.plain import assert_trains_like_the_plain_loop as check

FAKE = ["cpu:0", "cpu:1"]
SPLITS = [
    {"stages": 2, "chunks": 3, "recompute": "always"},
    {"stages": 4, "chunks": 4, "recompute": "never", "schedule": "zero-bubble"},
    {"stages": 4, "chunks": 3, "recompute": "except_last", "schedule": "interleaved"},
]
every_split = pytest.mark.parametrize("split", SPLITS, ids=lambda split: "-".join(map(str, split.values())))


@pytest.fixture(params=["cpu", pytest.param("fake", marks=pytest.mark.slow)])
def devices(request, monkeypatch):
    if request.param == "fake":
        fake_devices.install(monkeypatch)
    return FAKE if request.param == "fake" else "cpu"


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout(dropout)

    def forward(self, x, then=lambda layer, x: x, cache=None):
        if cache:
            cache["keys"].append(x.sin())
            x = torch.stack(cache["keys"]).square().mean(0)
        return then(self, self.dropout(self.linear(x).tanh()))


class Net(nn.Module):
    def __init__(self, middle, dropout=0.0):
        super().__init__()
        torch.manual_seed(1)
        self.last, self.first = nn.Linear(8, 4), nn.Linear(6, 8)  # Not in the order of their calls.
        self.layers, self.middle = nn.ModuleList(Layer(dropout) for _ in range(4)), middle
        self.gain = nn.Parameter(torch.ones(8))
        self.double()

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)) * self.gain)


def in_order(net, x):
    for layer in net.layers:
        x = layer(x)
    return x


def long_skips(net, x):
    seen = [x]
    for layer in net.layers:
        seen.append(layer(seen[-1]))
    return torch.stack(seen).sum(0) * seen[1]


def through_a_list(net, x):
    kept = []
    for layer in net.layers:
        x = layer(x, lambda _, y: (kept.append(y.sin()), y + kept[0])[1])
    return x + sum(kept)


def through_a_cache(net, x):
    cache = {"keys": []}
    for layer in net.layers:
        x = layer(x, cache=cache)
    return x + cache["keys"][0]


def through_attributes(net, x):
    for layer in net.layers:
        x = layer(x, lambda layer, y: (setattr(layer, "aside", y.cos()), y)[1])
    return x + sum(layer.aside for layer in net.layers)


def twice(net, x):
    return in_order(net, in_order(net, x))


def by_the_size(net, x):
    return net.layers[3](net.layers[0](x) if x.shape[-1] > 100 else net.layers[1](x))


def only_the_weight(net, x):
    return net.layers[3](F.linear(net.layers[0](x), net.layers[2].linear.weight))


def in_place(net, x):
    for layer in net.layers:
        x = x.clone()
        x += layer(x * 2)
    return x


def checkpointed(reentrant):
    def middle(net, x):
        for layer in net.layers:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    return middle


def checkpointed_together(net, x):
    return checkpoint(long_skips, net, x, use_reentrant=False)


def frozen_half(net, x):
    with torch.no_grad():
        teacher = in_order(net, x)
    return in_order(net, x) - teacher / 2


def penalty(net, x):
    y = in_order(net, x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y + slope


def implicit(net, x):
    """As in a deep equilibrium model, a hook runs a backward pass that must not reach the weights."""
    z = in_order(net, x)
    leaf = z.detach().requires_grad_()
    again = net.layers[3](leaf)
    z.register_hook(lambda gradient: gradient + torch.autograd.grad(again, leaf, gradient, retain_graph=True)[0])
    return z


def set_by_the_parent(net, x):
    for factor in (1.0, 3.0):
        for layer in net.layers:
            layer.factor = factor
            x = layer(x, lambda layer, y: y * layer.factor)
    return x


MIDDLES = [
    through_a_cache,
    implicit,
    set_by_the_parent,
    long_skips,
    through_a_list,
    through_attributes,
    twice,
    by_the_size,
    only_the_weight,
    in_place,
]
MIDDLES += [checkpointed(False), checkpointed(True), checkpointed_together, frozen_half, penalty]


@every_split
@pytest.mark.parametrize("middle", MIDDLES, ids=lambda middle: middle.__name__)
@pytest.mark.filterwarnings("ignore:Some activations are kept")
def test_it_trains_like_the_plain_loop(middle, split, devices):
    assert check(Net(middle), batches(), devices=devices, **split).plan.stages == split["stages"]


def test_a_cache_that_the_layers_add_to_does_not_prevent_recomputation():
    assert not check(Net(through_a_cache), batches(), recompute="always").plan.notes[1:]


def test_chunks_that_would_share_an_attribute_take_turns():
    notes = check(Net(through_attributes), batches(), stages=2, chunks=3).plan.notes
    assert "The stages take turns, because its layers pass a value" in notes[0].text


def test_the_stages_are_cut_in_the_order_of_the_calls():
    plan = fit(Net(in_order), batches(), balance=[2, 4]).plan
    assert [stage.first for stage in plan.layers] == ["first", "layers.1"]
    assert sum(stage.parameters for stage in plan.layers) == sum(map(torch.numel, Net(in_order).parameters()))


@pytest.mark.filterwarnings("ignore:.*advances an iterator")
def test_two_stages_work_at_the_same_time():
    barrier, arrived = threading.Barrier(2, timeout=60), itertools.count()

    def meet(_, x):
        if len(x) == 10 and next(arrived) in (1, 2):  # The first chunk in stage 2, and the second chunk in stage 1.
            barrier.wait()
        return x

    def middle(net, x):
        return net.layers[3](net.layers[0](x, meet), meet)

    fit(Net(middle), batches(20), balance=["layers.3"], chunks=2, recompute="never")
    assert next(arrived) == 4 and not barrier.broken


def dropping_layers(net, x):
    for layer in net.layers:
        x = x if random.random() < 0.3 else layer(x)
    return x


@pytest.mark.parametrize("middle", [long_skips, checkpointed(False), checkpointed(True), dropping_layers, twice])
def test_dropout_is_the_same_under_every_split(middle, devices):
    def train(**split):
        model = Net(middle, dropout=0.3)
        return model, fit(model, batches(), optimizer=sgd(model), seed=2, **split | {"chunks": 3}).losses

    expected = train(stages=1, recompute="never")
    for split in SPLITS:
        model, losses = train(devices=devices, **split)
        assert_same(losses, expected[1])
        assert_same(model, expected[0])


@pytest.mark.parametrize("middle", [in_order, checkpointed(False), checkpointed(True)])
@every_split
def test_the_gradients_are_those_of_the_masks_that_were_drawn(middle, split, devices):
    """A value that dropout has dropped must get no gradient."""
    model, checked = Net(middle, dropout=0.5), []

    def watch(_, inputs, output):
        if inputs[0].requires_grad:
            dropped = (output == 0).cpu()
            inputs[0].register_hook(lambda gradient: checked.append(bool(gradient.cpu()[dropped].any())))

    for layer in model.layers:
        layer.dropout.register_forward_hook(watch)
    fit(model, batches(), devices=devices, **split)
    assert len(checked) >= 36 and not any(checked)


def test_a_layer_that_draws_from_elsewhere_keeps_its_activations_and_the_run_says_so():
    own, masks = torch.Generator().manual_seed(0), []

    def noisy(x):
        masks.append(torch.rand(x.shape, generator=own))
        return (x * masks[-1]).sin()

    model = mlp(Apply(noisy))
    with pytest.warns(Notice, match=r"kept and not recomputed, because layer 2 \(Apply\) gives another result"):
        run = fit(model, batches(11), optimizer=sgd(model), recompute="always")
    reference = mlp(Apply(lambda x: (x * masks[-1]).sin()))
    assert_same(run.losses, check(reference, batches(11)).losses)
    assert_same(model, reference)


def test_a_write_that_the_plain_loop_refuses_is_refused_under_recomputation_too():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(mlp(Apply(lambda x: x.exp().add_(1))), batches(), recompute="always")


def test_hooks_that_a_model_adds_at_its_first_call_are_added_once():
    def middle(net, x):
        if not hasattr(net, "ready"):
            net.ready = net.layers[1].linear.register_forward_hook(lambda _, __, output: 2 * output)
        return in_order(net, x)

    check(Net(middle), batches(), stages=2, chunks=2)


def test_a_model_with_a_device_map_is_placed_anew_and_gets_its_hooks_back(monkeypatch):
    fake_devices.install(monkeypatch)
    model, reference = Net(long_skips), Net(long_skips)
    for layer in model.layers:
        add_hook_to_module(layer, AlignDevicesHook(execution_device="cpu"))
    hooked = [layer.forward for layer in model.layers]
    run = fit(model, batches(), optimizer=sgd(model), devices=FAKE, chunks=2)
    assert_same(run.losses, check(reference, batches()).losses)
    assert_same(model, reference)
    assert [layer.forward for layer in model.layers] == hooked


def test_nothing_of_dlnb_is_on_the_model_or_on_a_copy_made_during_a_step():
    copies, model = [], Net(lambda net, x: (copies.append(copy.deepcopy(net.layers[0])), in_order(net, x))[1])
    before = [set(vars(module)) for module in model.modules()]
    fit(model, batches(), stages=2, chunks=1)
    assert [set(vars(module)) for module in model.modules()] == before
    assert set(vars(copies[-1])) == set(vars(model.layers[0]))


def test_check_notices_damage_that_a_trial_could_not_undo():
    model = Net(in_order)
    weights = model.first.bias.detach().numpy()
    model.middle = lambda net, x: (weights.__iadd__(1), in_order(net, x))[1]
    with pytest.raises(dlnb.Error, match="running the model has changed first.bias"):
        fit(model, batches(), stages=2, chunks=1, check=True)


def test_validation_chunks_take_turns_if_the_model_keeps_state_only_in_eval_mode():
    threads = set()

    def middle(net, x):
        if net.training:
            return in_order(net, x)
        net.aside = x
        threads.add(threading.current_thread())
        return in_order(net, x) + net.aside

    model = Net(middle)
    run = fit(model, batches(), stages=2, chunks=4, val=batches(11) * 2)
    assert threads == {threading.current_thread()}
    ((x, y),) = batches(11)
    assert_same(run.history[-1]["val_loss"], F.cross_entropy(model.eval()(x), y).item())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_validation_takes_the_plain_loops_fast_path_from_its_first_batch_on():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)

        def forward(self, x):
            return self.body(x, src_key_padding_mask=torch.arange(5) > torch.arange(1, 4)[:, None]).mean(1)

    model, data = Encoder(), [(torch.randn(3, 5, 4), torch.randint(4, (3,)))]
    run = fit(model, data, lr=0, epochs=2, val=data)
    with torch.no_grad():
        expected = F.cross_entropy(model.eval()(data[0][0]), data[0][1]).item()
    assert_same([step["val_loss"] for step in run.history], [expected] * 2, 1e-6)


def with_statistics(net, x):
    return F.batch_norm(in_order(net, x), net.mean, net.variance, training=True)


def with_out(net, x):
    x = in_order(net, x)
    torch.mean(x.detach(), 0, out=net.mean)
    return x - net.mean


def inner_step(net, x):
    weight = net.layers[0].linear.weight
    y = in_order(net, x)
    return y + torch.autograd.grad(y.sum(), weight, create_graph=True)[0].sum(0)


@pytest.mark.parametrize("middle", [with_statistics, with_out, inner_step])
def test_the_models_own_code_reaches_the_tensors_of_another_device(middle, monkeypatch):
    fake_devices.install(monkeypatch)
    model = Net(middle)
    model.layers[3].linear.weight = model.layers[0].linear.weight
    model.register_buffer("mean", torch.zeros(8).double())
    model.register_buffer("variance", torch.ones(8).double())
    check(model, batches(), devices=FAKE, balance=[3, 3], chunks=1)


def test_layers_under_vmap_train_in_chunks():
    check(Net(lambda net, x: torch.vmap(partial(in_order, net))(x)), batches(), chunks=2, recompute="always")


@pytest.mark.parametrize("options", [{}, {"stages": 2, "chunks": 2, "recompute": "always"}])
def test_a_compiled_model_trains_and_stays_compiled(options):
    graphs, reference = [], Net(long_skips)
    model = torch.compile(Net(long_skips), backend=lambda graph, _: graphs.append(graph) or graph)
    run = fit(model, batches(), optimizer=sgd(model), **options)
    assert_same(run.losses, check(reference, batches()).losses)
    assert graphs == [] and "without torch.compile" in run.plan.notes[-1].text
    torch.compiler.reset()
    assert_same(model(batches()[0][0]), reference(batches()[0][0]))
    assert graphs
