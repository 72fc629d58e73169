"""A run that offloads has the losses, the weights and the optimizer state of the plain loop."""

import copy
from functools import partial

import bitsandbytes
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import dlnb
from tests.support import fake_devices
from tests.support.offloading import TIGHT, WIDTH, Deep, Layer, adamw, in_files
from tests.support.plain import assert_same, assert_trains_like_the_plain_loop, batches, fit, plain_loop, sgd

DATA = batches(40, 40, 40)


def check(model, data=DATA, optimizer=adamw, **options):
    run = assert_trains_like_the_plain_loop(model, data, optimizer=optimizer, **options)
    assert run.plan.offload
    return run


def test_clipping_and_a_scheduler(place):
    scheduler = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=7)
    run = check(Deep(), clip=0.05, scheduler=scheduler, epochs=2, check=True, **place)
    assert run.plan.offload.weights and str(run.plan).endswith("offload")


@pytest.mark.parametrize("place", ["cpu", "cuda"], indirect=True)
def test_check_passes_in_bf16(place, capsys):
    fit(Deep(16).float(), [(x.float(), y) for x, y in DATA], precision="bf16", check=True, progress=True, **place)
    assert "Check passed" in (shown := capsys.readouterr().out) and "offload" in shown


@pytest.mark.slow
@settings(max_examples=12, deadline=None)
@given(st.integers(400, 2000), st.integers(1, 150), st.sampled_from(["auto", 1, 3]), st.sampled_from([None, 0.1]))
def test_any_budget_batch_and_chunks(kilobytes, rows, chunks, clip):
    memory = 1000 * kilobytes + (0 if chunks == "auto" else 5000 * rows)
    assert_trains_like_the_plain_loop(
        Deep(), batches(rows, rows), optimizer=adamw, memory=memory, chunks=chunks, clip=clip
    )


def test_more_memory_offloads_less_until_nothing_is_offloaded():
    plans = [
        dlnb.plan(Deep(), DATA, loss="cross_entropy", devices="cpu", memory=f"{n}kB") for n in (400, 1200, 2000, 3000)
    ]
    sizes = [plan.offload.on_disk if plan.offload else 0 for plan in plans]
    assert sizes[0] > sizes[1] > sizes[2] > sizes[3] == 0


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_stages(place, schedule):
    check(Deep(24), stages=4, chunks=4, schedule=schedule, clip=0.05, **place | {"memory": "2800kB"})


def test_on_a_slow_disk_all_chunks_go_through_one_block_before_the_next(place, monkeypatch):
    monkeypatch.setattr("dlnb.pipeline.common.disk.Disk.speed", 1.0)
    run = check(Deep(), chunks=4, clip=0.05, recompute="always", **place | {"memory": "800kB"})
    assert (run.plan.schedule == "breadth-first") == (run.plan.stages == 1)


class Lion(optim.Optimizer):
    """It counts the steps for a whole group, and makes new tensors for its state."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 1e-3, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                state["mean"] = 0.9 * state.get("mean", 0) + weight.grad
                weight -= group["lr"] / group["steps"] * state["mean"] / state["mean"].norm()


class Periodic(optim.Optimizer):
    """It keeps the last gradient itself, gives weights new memory, and shrinks them all at every second step."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})
        self.steps = 0

    def step(self):
        self.steps += 1
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.data = weight.data - 0.1 * (weight.grad + self.state[weight].get("last", 0))
                self.state[weight]["last"] = weight.grad
            if not self.steps % 2:
                weight.data.mul_(0.9)


def with_its_own_step(weights):
    step = (made := optim.Adam(weights := list(weights), eps=1e-4)).step
    made.step = lambda: (nn.utils.clip_grad_value_(weights, 1e-4), step())
    return made


def test_a_step_that_the_user_has_wrapped_sees_every_gradient():
    check(Deep(), optimizer=lambda model: with_its_own_step(model.parameters()), memory="700kB")


def test_an_optimizer_that_keeps_gradients_and_replaces_memory():
    check(model := Deep(), optimizer=lambda model: Periodic(model.parameters()), memory="700kB")
    assert in_files(model.parameters()) > 400_000


def test_sparse_gradients():
    model = nn.Sequential(nn.Embedding(99, WIDTH, sparse=True), *Deep().layers, nn.Linear(WIDTH, 4)).double()
    data = [(torch.arange(20) + n, torch.arange(20) % 4) for n in range(3)]
    reference, optimizer = copy.deepcopy(model), partial(optim.SGD, lr=0.1, momentum=0.9)
    assert fit(model, data, optimizer=optimizer, memory="800kB").plan.offload
    plain_loop(reference, data, F.cross_entropy, optimizer(reference.parameters()))
    assert_same(model, reference)


def test_what_a_callback_keeps_stays_and_what_it_replaces_is_offloaded_again():
    def train(**options):
        def callback(*_):
            kept.append(model.layers[0].inner[0].weight.grad.detach())
            for weight in model.parameters():
                weight.data = weight.data.clamp(-0.1, 0.1)

        kept, model = [], Deep()
        fit(model, DATA, optimizer=adamw(model), callbacks=[callback], **options)
        return kept, model

    (kept, model), expected = train(**TIGHT), train()
    assert_same(kept, expected[0])
    assert_same(model, expected[1])
    assert in_files(model.parameters()) > 400_000


@pytest.mark.parametrize("as_in_older_torch", [False, True])
def test_views_and_weights_that_share_memory_follow_even_after_numpy(monkeypatch, as_in_older_torch):
    if as_in_older_torch:
        monkeypatch.setattr("dlnb.pipeline.common.storages.SWAP_MEMORY", "missing")

    def shared():
        model = Deep()
        model.layers[1].inner[0].weight.detach().numpy()
        model.layers[5].inner[0].weight.data = model.layers[1].inner[0].weight.data
        return model

    views, reference = (model := shared()).state_dict(), shared()
    bystander = torch.nn.LazyLinear(2)
    fit(model, DATA, optimizer=adamw(model), **TIGHT)
    plain_loop(reference, DATA, F.cross_entropy, adamw(reference))
    assert_same(views, reference.state_dict())
    assert bystander.has_uninitialized_params()


def test_a_scheduler_reads_the_latest_weights():
    def scheduler(optimizer):
        weight = optimizer.param_groups[0]["params"][2]
        return optim.lr_scheduler.LambdaLR(optimizer, lambda _: abs(weight.sum().item()))

    check(Deep(), scheduler=scheduler, **TIGHT)


OPTIMIZERS = {
    **{kind.__name__: kind for kind in (optim.Adagrad, optim.NAdam, optim.ASGD, optim.RMSprop, optim.Adafactor, Lion)},
    "plain SGD": partial(optim.SGD, lr=0.1),
    "amsgrad": partial(optim.Adam, amsgrad=True, eps=1e-4),
}


@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizers(place, kind):
    check(Deep(), optimizer=lambda model: kind(model.parameters()), clip=0.05, **place | {"memory": "700kB"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [bitsandbytes.optim.AdamW8bit, partial(optim.AdamW, fused=True)], ids=["8-bit", "fused"]
)
def test_optimizers_for_float32(kind):
    model, reference, data = Deep(24).float(), Deep(24).float(), [(x.float(), y) for x, y in DATA]
    ours, theirs = kind(model.parameters()), kind(reference.parameters())
    run = fit(model, data, optimizer=ours, memory="350kB")
    assert run.plan.offload.weights
    assert_same(run.losses, plain_loop(reference, data, F.cross_entropy, theirs), 1e-6)
    assert_same(model, reference, 1e-6)


def test_an_optimizers_hooks_run_once_and_see_every_gradient():
    def hooked(model):
        made = adamw(model)
        made.register_step_pre_hook(
            lambda *_: [weight.grad.clamp_(-1e-3, 1e-3) for weight in model.parameters()] and None
        )
        made.register_step_post_hook(lambda *_: [weight.data.mul_(0.99) for weight in model.parameters()] and None)
        return made

    check(Deep(), optimizer=hooked, clip=0.1, memory="700kB")


def test_an_optimizer_that_couples_the_weights_is_refused():
    class Normalized(optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
            super().step()

    model = Deep()
    with pytest.raises(ValueError, match="No plan fits.*Normalized doesn't update each weight by itself"):
        fit(model, DATA, optimizer=Normalized(model.parameters()), **TIGHT)
    assert_same(model, Deep(), 0)


def reads_the_last_weight(model, x):
    return x + 0.1 * F.linear(x, model.layers[-1].inner[0].weight).tanh()


def tied():
    model = Deep()
    model.layers[6].inner[0].weight = model.layers[1].inner[0].weight
    return model


def partly_frozen():
    model = Deep(12)
    model.layers[:3].requires_grad_(False), model.layers[7].requires_grad_(False)
    return model


class Clamping(Layer):
    def forward(self, x):
        self.inner[0].weight.data.mul_(0.99)
        return super().forward(x)


class Checkpointing(Layer):
    def forward(self, x):
        return x + checkpoint(self.inner, x, use_reentrant=False)


def with_a(kind):
    model = Deep()
    model.layers[3] = kind().double()
    return model


def transposed():
    model = Deep()
    for layer in model.layers:
        layer.inner[0].weight.data = layer.inner[0].weight.data.T
    return model


MODELS = {
    "tied": tied,
    "partly frozen": partly_frozen,
    "BatchNorm": lambda: Deep(middle=lambda: [nn.BatchNorm1d(WIDTH)]),
    "a weight that is read early": lambda: Deep(between=reads_the_last_weight),
    "a layer that changes its weight": lambda: with_a(Clamping),
    "its own checkpointing": lambda: with_a(Checkpointing),
    "transposed weights": transposed,
    "a Sequential": lambda: nn.Sequential((model := Deep()).first, *model.layers, model.head),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_models(place, build):
    check(build(), clip=0.05, **place | {"memory": "1MB" if len(place.get("devices", "")) != 2 else "900kB"})


def test_a_hook_on_a_weight_sees_the_whole_gradient(place):
    model, reference = Deep(), Deep()
    for weight in (*model.parameters(), *reference.parameters()):
        if weight.numel() == WIDTH**2:  # A move to a fake device would lose the hook.
            weight.register_hook(lambda gradient: gradient / gradient.norm())
    fit(model, DATA, optimizer=sgd(model), chunks=2, stages=1, **place | {"memory": "700kB"})
    plain_loop(reference, DATA, F.cross_entropy, sgd(reference))
    assert_same(model, reference)


def test_dropout_is_that_of_a_run_with_room():
    models = [Deep(middle=lambda: [nn.Dropout()]) for _ in range(2)]
    for model, options in zip(models, [{"memory": "700kB"}, {}], strict=True):
        assert bool(fit(model, DATA, seed=1, chunks=2, **options).plan.offload) == bool(options)
    assert_same(*models)


def test_no_weight_is_stale_for_a_callback_the_loader_or_a_validation(place):
    def look(model):
        return sum(weight.detach().cpu().sum().item() for weight in model.parameters())

    def gradients(model):
        return sum(weight.grad.cpu().sum().item() for weight in model.parameters())

    reference, expected = Deep(), []
    optimizer = adamw(reference)
    for batch in DATA:
        plain_loop(reference, [batch], F.cross_entropy, optimizer, clip=0.05)
        expected.append(
            [look(reference), gradients(reference), F.cross_entropy(reference(DATA[0][0]), DATA[0][1]).item()]
        )
    looks, slopes, losses = map(list, zip(*expected, strict=True))

    def train(model, data=DATA, **options):
        return fit(model, data, optimizer=adamw(model), clip=0.05, **options, **place)

    seen = []
    train(model := Deep(), callbacks=[lambda *_: seen.append([look(model), gradients(model)])])
    assert_same(seen, [list(pair) for pair in zip(looks, slopes, strict=True)])
    seen, model = [], Deep()
    train(model, (seen.append(look(model)) or batch for batch in DATA))
    assert_same(seen[1:], looks[:2])
    assert_same([each["val_loss"] for each in train(Deep(), val=DATA[:1], val_every=1).history], losses)


def test_a_step_that_is_not_finite_changes_nothing(place):
    class Poison(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.clone())
        backward = staticmethod(lambda ctx, slope: slope * (float("nan") if len(ctx.saved_tensors[0]) == 39 else 1))

    model, reference = (Deep(between=lambda _, x: Poison.apply(x)) for _ in range(2))
    for each in (model, reference):  # Only offloaded weights then have gradients.
        for weight in each.parameters():
            weight.requires_grad_(weight.numel() == WIDTH**2)
    ours, theirs = adamw(model), adamw(reference)
    with pytest.raises(FloatingPointError, match="gradient of layers.* is not finite at step 3"):
        fit(model, batches(40, 40, 39), optimizer=ours, chunks=1, **place | {"memory": "900kB"})
    plain_loop(reference, batches(40, 40), F.cross_entropy, theirs)
    assert_same(model, reference)
    assert_same(ours, theirs)


@pytest.mark.slow
def test_fp16_skips_the_steps_that_a_run_with_room_skips():
    data = [(x.float(), y) for x, y in batches(*[40] * 12)]
    models, loss = [Deep(24).float(), Deep(24).float()], lambda output, target: 100 * F.cross_entropy(output, target)
    runs = [
        fit(model, data, loss=loss, optimizer="adam", precision="fp16", clip=1.0, chunks=1, **options)
        for model, options in zip(models, [{"memory": "300kB"}, {}], strict=True)
    ]
    steps = {int(entry["step"]) for entry in runs[0].optimizer.state.values()}
    assert runs[0].plan.offload and len(steps) == 1 and 0 < min(steps) < 12
    assert_same(runs[0].losses, runs[1].losses, 1e-3)
    assert_same(*models, 1e-4)


def test_a_longer_batch_starts_the_offloading_in_mid_run(place):
    if "devices" in place:
        place = (
            place | {"devices": place["devices"][:1]}
            if isinstance(place["devices"], list)
            else pytest.skip("A GPU has to run out.")
        )
    plans, model = [], Deep(middle=lambda: [nn.BatchNorm1d(WIDTH)])
    check(
        model,
        batches(4, 4, 250, 4),
        callbacks=[lambda run, _: plans.append(bool(run.plan.offload))],
        **place | {"memory": "2500kB"},
    )
    assert plans == [False, False, True, True]


def test_a_second_call_with_room_goes_on_from_the_offloaded_state(place):
    model, reference = Deep(), Deep()
    ours, theirs = adamw(model), adamw(reference)
    for options in (place, place, place | {"memory": None}, place):
        fit(model, DATA, optimizer=ours, chunks=1, **options)
        assert bool(in_files(model.parameters())) <= bool(options["memory"])
    plain_loop(model, DATA, F.cross_entropy, ours)
    plain_loop(reference, DATA, F.cross_entropy, theirs, epochs=5)
    assert_same(model, reference)
    assert_same(ours, theirs)
    assert_same(copy.deepcopy(model)(DATA[0][0]), reference(DATA[0][0]))


@pytest.mark.parametrize("capacity", [520_000, 700_000, 1_200_000])
def test_a_device_holds_no_more_than_it_has(capacity, monkeypatch):
    fake_devices.install(monkeypatch)
    fake_devices.capacity["cpu:0"] = capacity
    check(Deep(), batches(16, 16, 16, 16), devices=["cpu:0"], memory=capacity)
    assert 0.5 * capacity < fake_devices.peak["cpu:0"] <= capacity


@pytest.mark.slow
def test_ram_beside_a_device_is_used_before_the_disk(monkeypatch):
    fake_devices.install(monkeypatch)
    monkeypatch.setattr("dlnb.pipeline.offload.tiers._STAGING", 0)
    found = []
    for host_memory in ("100kB", "1MB", None):
        run = check(model := Deep(), devices=["cpu:0"], host_memory=host_memory, **TIGHT)
        found.append(in_files([*model.parameters(), *(each["exp_avg"] for each in run.optimizer.state.values())]))
    assert found[0] > found[1] > found[2] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": False}, r"No plan fits: `memory` is 600 kB, and the weights.* take 2.1\d MB. Leave `offload` out"),
        ({"memory": "100kB"}, "No plan fits: `memory` is 100 kB, and the smallest needs"),
        ({"offload": "/dev/shm"}, "/dev/shm is in RAM.*Give `offload` a folder on another disk"),
        ({"offload": "/proc/none"}, "Can't write to the folder /proc/none"),
        ({"offload": 3}, "`offload` must be the path of a folder"),
        ({"offload": "s3://bucket"}, "on a local disk"),
        ({"offload": "files", "engine": "distributed"}, "Stages in processes don't offload"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(dlnb.Error, match=message):
        fit(model := Deep(), DATA, **TIGHT | options)
    assert_same(model, Deep(), 0)


def test_the_view_shows_the_tiers_the_wait_and_the_wear(capsys):
    fit(Deep(), DATA, progress=True, **TIGHT)
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("The plan offloads", "on disk 2.", "writes per hour", "waiting"))
