"""Losses, weights and optimizer state equal the plain loop's."""

import copy
import functools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler as schedulers

from tests.support.plain import Apply, assert_same, batches, every_layout, fit, mlp, plain_loop, sgd
from tests.support.plain import assert_trains_like_the_plain_loop as check

pytestmark = pytest.mark.usefixtures("engine")

WEIGHTS = torch.tensor([0.1, 1.0, 5.0, 0.0]).double()


@every_layout
@pytest.mark.all_layouts
def test_uneven_chunks_a_short_batch_and_fewer_rows_than_chunks(layout):
    check(mlp(), batches(11, 11, 7, 2, 1), epochs=2, **layout)


@pytest.mark.slow
def test_any_split_of_any_batches(engine):
    settings(max_examples=60 if engine == "threads" else 12)(given(st.data())(any_split))()


def any_split(data):
    draw = data.draw
    cuts = [0, *sorted(draw(st.sets(st.integers(1, 4)))), 5]
    losses = [F.cross_entropy, nn.CrossEntropyLoss(reduction="sum"), lambda out, y: F.cross_entropy(out, y) ** 2]
    check(
        mlp(),
        batches(*draw(st.lists(st.integers(1, 12), min_size=1, max_size=3))),
        draw(st.sampled_from(losses)),
        balance=np.diff(cuts),
        chunks=draw(st.integers(1, 9)),
        schedule=draw(st.sampled_from(["gpipe", "1f1b"])),
        recompute=draw(st.sampled_from(["always", "except_last", "never"])),
        clip=draw(st.sampled_from([None, 0.1])),
    )


@every_layout
@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(reduction="sum"),
        nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
        functools.partial(F.nll_loss, weight=WEIGHTS),
    ],
    ids=["mean", "sum", "smoothed", "partial"],
)
def test_ignored_labels_and_class_weights_spread_unevenly(layout, loss):
    # One chunk is all ignored, and one has only the class of weight zero.
    labels = torch.tensor([-100, -100, -100, -100, 3, 3, 3, 3, 2, 0, 1, -100])
    check(mlp(), [(x, labels) for x, _ in batches(12, 12)], loss, **layout)


@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(),
        nn.L1Loss(reduction="sum"),
        F.smooth_l1_loss,
        nn.HuberLoss(delta=0.2),
        nn.BCEWithLogitsLoss(pos_weight=WEIGHTS),
        nn.BCEWithLogitsLoss(weight=torch.rand(11, 4).double()),
        nn.KLDivLoss(reduction="batchmean"),
        nn.PoissonNLLLoss(),
        nn.SoftMarginLoss(),
        nn.CrossEntropyLoss(WEIGHTS),
    ],
    ids=lambda loss: getattr(loss, "__name__", repr(loss)),
)
def test_losses_with_float_targets(loss):
    check(mlp(), [(x, x[:, :4].softmax(1)) for x, _ in batches()], loss, stages=2, chunks=4)


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_loss_that_broadcasts_over_rows():
    check(mlp(outputs=1), [(x, x[:, 0]) for x, _ in batches()], nn.MSELoss(), stages=2, chunks=4)


def dice(output, target):
    chance, truth = output.softmax(1), F.one_hot(target, 4)
    return 1 - (2 * (chance * truth).sum(0) / (chance + truth).sum(0)).mean()


def contrastive(output, _):
    return F.cross_entropy(output @ output.T, torch.arange(len(output)))


def masked_mean(output, target):
    return (output[target > 1] ** 2).mean()


class Squared(nn.CrossEntropyLoss):
    def forward(self, output, target):
        return super().forward(output, target) ** 2


@every_layout
@pytest.mark.parametrize("loss", [dice, contrastive, masked_mean, Squared()], ids=["dice", "pairs", "masked", "sub"])
def test_a_loss_that_we_do_not_know_sees_the_whole_batch(layout, loss):
    check(mlp(), batches(), loss, **layout)


@every_layout
def test_loss_count_lets_a_loss_split(layout):
    check(mlp(), batches(), masked_mean, loss_count=lambda chunk: (chunk[1] > 1).sum(), **layout)


def test_loss_count_is_what_keeps_the_whole_batch_from_the_loss(capsys):
    def largest(**options):
        fit(mlp(), batches(20), loss=lambda out, y: print(len(y)) or F.cross_entropy(out, y), chunks=4, **options)
        return max(int(line.split()[-1]) for line in capsys.readouterr().out.splitlines())

    assert largest() == 20
    assert largest(loss_count=lambda chunk: len(chunk[0])) < 10


@every_layout
def test_a_loss_with_weights_of_its_own_and_a_penalty_on_the_models(layout):
    class Tempered(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()).double())
            self.penalty = lambda: model[0].weight.norm()

        def forward(self, output, target):
            return F.cross_entropy(output / self.temperature, target) + 0.1 * self.penalty()

    reference, model = mlp(), mlp()
    theirs, ours = Tempered(reference), Tempered(model)
    losses = plain_loop(
        reference, batches(), theirs, torch.optim.SGD([*reference.parameters(), theirs.temperature], 0.1)
    )
    assert_same(fit(model, batches(), loss=ours, optimizer="sgd", lr=0.1, **layout).losses, losses)
    assert_same(model, reference)
    assert_same(ours, theirs)


@every_layout
@pytest.mark.parametrize("clip", [0.05, 100.0])
def test_clipping_is_global(layout, clip):
    check(mlp(), batches(), clip=clip, **layout)


@pytest.mark.parametrize("lr_every", ["step", "epoch"])
@pytest.mark.parametrize(
    "scheduler",
    [lambda opt: schedulers.StepLR(opt, 2, 0.5), lambda opt: schedulers.OneCycleLR(opt, 0.1, total_steps=9)],
)
def test_schedulers(scheduler, lr_every):
    check(mlp(), batches(), scheduler=scheduler, lr_every=lr_every, epochs=3, stages=2, chunks=3)


@every_layout
def test_adamw_with_groups(layout):
    def adamw(model):
        return torch.optim.AdamW([{"params": model[4].parameters(), "lr": 0.1}, {"params": model[:4].parameters()}])

    check(mlp(), batches(), optimizer=adamw, **layout)


@every_layout
def test_frozen_first_layers(layout):
    model = mlp()
    model[:3].requires_grad_(False)
    check(model, batches(), **layout)


@every_layout
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.all_layouts
def test_integer_inputs_and_a_tied_weight(layout, sparse):
    embedding, head = nn.Embedding(9, 8, sparse=sparse), nn.Linear(8, 9, bias=False)
    head.weight = embedding.weight
    model = nn.Sequential(embedding, nn.Linear(8, 8), nn.Tanh(), head, Apply(lambda x: x.transpose(1, 2))).double()
    balance = {1: [5], 2: [2, 3], 3: [1, 2, 2]}[layout["stages"]]
    data = [(torch.randint(9, (7, length)), torch.randint(9, (7, length))) for length in (5, 3, 6)]
    check(model, data, balance=balance, clip=0.5, **layout)
    assert head.weight is embedding.weight


def test_sparse_gradients():
    model = nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Tanh(), nn.Linear(8, 4)).double()
    data = [(torch.randint(9, (7,)), torch.randint(4, (7,))) for _ in range(3)]
    check(model, data, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1), stages=2, chunks=3)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_a_layer_in_three_stages_sums_in_the_same_order_at_every_run(schedule):
    def train():
        torch.manual_seed(0)
        shared = nn.Linear(8, 8)
        model = mlp(shared, nn.Tanh(), shared, nn.Tanh(), shared)
        check(model, batches(), balance=[3, 2, 5], chunks=5, schedule=schedule, recompute="except_last")
        return model

    first = train()
    for _ in range(3):
        assert_same(train(), first, tolerance=0)


@dataclass
class Pair:
    hidden: torch.Tensor
    skip: torch.Tensor


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: (x.sin(), x, x > 0, None, 3), lambda t: t[0] * t[2] + t[1] * t[4]),
        (lambda x: (x.sin(), x.cos()), lambda t: t[1]),
        (lambda x: (x * 2,) * 2, lambda t: t[0].mul_(3) + t[1]),
        (lambda x: {"a": [x.sin()], "b": x}, lambda d: d["a"][0] * d["b"]),
        (lambda x: Pair(x.sin(), x), lambda pair: pair.hidden * pair.skip),
    ],
    ids=["tuple", "unused", "same-tensor", "dict", "dataclass"],
)
def test_containers_cross_cuts(pack, unpack, recompute):
    model = mlp(Apply(pack), nn.Identity(), Apply(unpack))
    check(model, batches(), balance=[3, 1, 4], chunks=3, recompute=recompute)


@every_layout
def test_several_outputs_and_targets(layout):
    def loss(output, target):
        return F.cross_entropy(output[0], target["class"]) + (output[1] - target["value"]).abs().max()

    model = mlp().append(Apply(lambda x: (x, x.sum(1))))
    check(model, [(x, {"class": y, "value": x[:, 0]}) for x, y in batches()], loss, **layout)


@pytest.mark.parametrize("first", [nn.Bilinear(6, 6, 6), Apply(lambda pair: pair[0] * pair[1])], ids=["args", "tuple"])
def test_several_inputs(first):
    model = nn.Sequential(copy.deepcopy(first), *mlp()).double()
    reference, data = copy.deepcopy(model), [(x, x.flip(1), y) for x, y in batches()]

    def call(a, b):
        return reference[1:](reference[0]((a, b)) if isinstance(first, Apply) else reference[0](a, b))

    losses = plain_loop(call, data, F.cross_entropy, sgd(reference))
    assert_same(fit(model, data, optimizer=sgd(model), stages=2, chunks=3).losses, losses)
    assert_same(model, reference)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("recompute", ["never", "except_last", "always"])
def test_in_place_operations_just_after_a_cut_and_on_the_input(schedule, recompute):
    model = nn.Sequential(
        Apply(lambda x: x.mul_(2)), nn.Linear(6, 8), nn.Flatten(), nn.LeakyReLU(0.3, inplace=True), nn.Linear(8, 4)
    ).double()
    data = batches()
    check(model, data, balance=[2, 3], chunks=3, schedule=schedule, recompute=recompute)
    assert_same(data, batches(), tolerance=0)


@every_layout
def test_a_transformer_and_an_lstm(layout):
    model = nn.Sequential(
        nn.Embedding(9, 8),
        nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
        nn.LSTM(8, 8, batch_first=True),
        Apply(lambda result: result[0][:, -1]),
        nn.Linear(8, 4),
    ).double()
    check(model, [(torch.randint(9, (7, 5)), torch.randint(4, (7,))) for _ in range(2)], **layout)


def test_two_calls_with_one_optimizer_equal_one_call():
    data, options = batches(*[9] * 10), {"stages": 2, "chunks": 3, "seed": 4}
    whole, halves = mlp(nn.Dropout(0.3)), mlp(nn.Dropout(0.3))
    expected = fit(whole, data, **options)
    first = fit(halves, data[:5], **options)
    second = fit(halves, data[5:], optimizer=first.optimizer, **options)
    assert first.losses + second.losses == expected.losses
    assert_same(halves, whole, tolerance=0)
    assert_same(second.optimizer, expected.optimizer, tolerance=0)


def test_a_step_limit_takes_no_extra_batch_from_a_generator():
    data, reference, model = batches(*[9] * 10), mlp(), mlp()
    losses = plain_loop(reference, data, F.cross_entropy, sgd(reference))
    stream, optimizer = iter(data), sgd(model)
    runs = [fit(model, stream, steps=5, optimizer=optimizer, stages=2) for _ in range(2)]
    assert_same(runs[0].losses + runs[1].losses, losses)
    assert_same(model, reference)


def test_convolutions_under_zero_bubble():
    convolutions = nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.ReLU(True), nn.Conv2d(4, 4, 2, dilation=2, bias=False)
    model = nn.Sequential(nn.Conv2d(2, 2, 1), *convolutions, nn.Conv2d(4, 4, 3, padding="same"), nn.Flatten()).double()
    data = [(torch.randn(7, 2, 6, 6).double(), torch.randint(4, (7,))) for _ in range(2)]
    check(model, data, balance=[1, 5], chunks=3, schedule="zero-bubble")
