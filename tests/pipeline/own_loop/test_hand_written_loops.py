import copy
import gc
import itertools
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import dlnb
from dlnb.pipeline.offload.gradients import OffloadedGradients
from tests.support import fake_devices, offloading
from tests.support.offloading import Deep, adamw
from tests.support.own_loops import ON_A_GPU, ON_THE_CPU, PLACES, assert_runs_like_the_plain_cell, options_for, shown
from tests.support.plain import Recurrent, assert_same, batches, mlp, sgd

TIGHT = "700kB"


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * ("from fakes" in name)) for name in PLACES])
def place(request, monkeypatch):
    return options_for(request.param, TIGHT, monkeypatch)


@pytest.fixture(params=ON_THE_CPU)
def on_cpu(request, monkeypatch):
    return options_for(request.param, TIGHT, monkeypatch)


def loop(model, make_optimizer=adamw, data=None):
    optimizer, found = make_optimizer(model), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    for number, (x, y) in enumerate(data or batches(5, 7, 3, 9, 5, 4), 1):
        (loss := F.cross_entropy(model(x), y) / 2).backward()
        found += [loss.item(), *(each.grad.to("cpu").sum().item() for each in model.parameters() if each.requires_grad)]
        if number % 2 == 0:
            found.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad(set_to_none=number == 2)
    return found, optimizer.state_dict()["state"]


def with_dropout():
    return Deep(middle=lambda: [nn.Dropout(0.3), nn.BatchNorm1d(offloading.WIDTH)])


def test_accumulation_clipping_and_a_scheduler(place):
    run, text = assert_runs_like_the_plain_cell(Deep, loop, **place)
    assert bool(run.plan.offload) == ("memory" in place) and len(run.losses) == 3 and "samples/s" in text
    plain_losses = loop(Deep())[0]
    assert run.losses[0] == pytest.approx(plain_losses[0] + plain_losses[37], rel=1e-6)


def test_dropout_draws_from_the_users_own_generator(on_cpu):
    _, text = assert_runs_like_the_plain_cell(with_dropout, lambda model: (loop(model), torch.rand(3)), **on_cpu)
    assert "masks" not in text


@pytest.mark.parametrize("where", ON_A_GPU)
def test_a_loop_that_moves_its_model_and_batches_to_the_gpu_keeps_its_masks(where, monkeypatch):
    def cell(model):
        data = [(x.cuda(), y.cuda()) for x, y in batches(5, 7, 3, 9)]
        return loop(model.cuda(), data=data), torch.rand(3, device="cuda")

    _, text = assert_runs_like_the_plain_cell(with_dropout, cell, **options_for(where, TIGHT, monkeypatch))
    assert "masks" not in text


@pytest.mark.parametrize("where", ["recomputed", "recomputed on cuda"])
def test_an_lstm_keeps_the_plain_loops_masks(where, monkeypatch):
    device = "cuda" if "cuda" in where else "cpu"

    def build():
        return mlp(*(Recurrent(8, 8, 2, batch_first=True, dropout=0.5) for _ in range(2)), nn.Dropout())

    def cell(model):
        return loop(model.to(device), data=[(x.to(device), y.to(device)) for x, y in batches(5, 7, 3, 9)])

    assert_runs_like_the_plain_cell(build, cell, **options_for(where, None, monkeypatch))


def test_on_other_devices_the_run_says_that_masks_differ(monkeypatch):
    options, results = options_for("two fakes", TIGHT, monkeypatch), []
    for recompute in ("never", "always"):
        fake_devices._generators.clear()
        with dlnb.pipelined(model := with_dropout(), recompute=recompute, progress=False, **options) as run:
            loop(model)
        results.append(model)
    assert_same(*results)
    assert "Dropout has other masks" in shown(run)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.integers(800, 3000), st.lists(st.integers(2, 40), min_size=4, max_size=4), st.booleans())
def test_any_budget_and_any_batches(kilobytes, sizes, momentum):
    def cell(model):
        return loop(model, sgd if momentum else adamw, batches(*sizes))

    assert_runs_like_the_plain_cell(with_dropout, cell, memory=f"{kilobytes}kB", devices="cpu")


def test_only_as_much_is_recomputed_as_the_budget_requires():
    def count_calls(memory):
        model, calls = Deep(), itertools.count()
        for layer in model.layers:
            layer.inner[0].register_forward_hook(lambda _, __, output: output + 0 * next(calls))
        with dlnb.pipelined(model, memory=memory, devices="cpu", offload=False, progress=False):
            loop(model, sgd, batches(400, 400))
        return next(calls)

    assert count_calls("30MB") == 16 < count_calls("5400kB") < count_calls("4800kB") <= 32


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("where", ON_THE_CPU + ON_A_GPU)
def test_autocast_and_a_scaler_that_skips_a_step(where, fused, monkeypatch):
    device = "cuda" if "cuda" in where else "cpu"

    def cell(model):
        model.to(device)
        optimizer, losses = torch.optim.AdamW(model.parameters(), eps=1e-3, fused=fused), []
        scaler = torch.amp.GradScaler(device, init_scale=2.0**19)
        for x, y in batches(*[6] * 6):
            with torch.autocast(device, torch.float16):
                loss = F.cross_entropy(model(x.float().to(device)), y.to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
        assert 2**13 < scaler.get_scale() < 2**19
        cell.losses = losses
        return losses, scaler.get_scale()

    options = options_for(where, "400kB", monkeypatch)
    run, _ = assert_runs_like_the_plain_cell(lambda: Deep().float(), cell, 1e-6, **options)
    assert run.losses == pytest.approx(cell.losses)


def test_a_fused_optimizer_skips_a_step_that_overflows_on_two_devices():
    model, before = Deep(), Deep()
    optimizer, ((x, y),) = torch.optim.AdamW(model.parameters(), fused=True), batches(6)
    with dlnb.pipelined(model, devices="cpu", progress=False):
        (F.cross_entropy(model(x), y) * torch.inf).backward()
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(1.0), torch.tensor(2.0)  # As GradScaler sets them.
        optimizer.step()
    assert_same(model, before)
    assert {entry["step"].item() for entry in optimizer.state.values()} == {0}


class Centred(torch.optim.AdamW):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.grad -= weight.grad.mean()
        return super().step(closure)


def with_hooks(model):
    def double_gradients(own, *_):
        for weight in own.param_groups[0]["params"]:
            weight.grad.mul_(2)

    optimizer = adamw(model)
    optimizer.register_step_pre_hook(double_gradients)
    optimizer.register_step_post_hook(lambda own, *_: [each.data.mul_(0.99) for each in own.param_groups[0]["params"]])
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [with_hooks, lambda m: Centred(m.parameters(), eps=1e-4), lambda m: torch.optim.Adafactor(m.parameters())]
)
@pytest.mark.parametrize("where", ["offloaded", "offloaded from fakes"])
def test_other_optimizers(make, where, monkeypatch):
    run, _ = assert_runs_like_the_plain_cell(
        Deep, lambda m: loop(m, make), 1e-7, **options_for(where, TIGHT, monkeypatch)
    )
    assert run.plan.offload


def test_an_optimizer_that_cannot_be_offloaded_is_refused_before_it_changes_a_weight():
    def cell(model):
        optimizer, ((x, y),) = torch.optim.LBFGS(model.parameters(), max_iter=3), batches(5)

        def closure():
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss

        return optimizer.step(closure).item()

    assert_runs_like_the_plain_cell(Deep, cell, devices="cpu", recompute="always")
    block = dlnb.pipelined(model := Deep(), memory=TIGHT, devices="cpu", progress=False)
    with pytest.raises(ValueError, match="can't offload it, because LBFGS"), block:
        cell(model)
    assert_same(model, Deep(), 0)


def test_a_teacher_counts_against_the_budget(place):
    def cell(model):
        teacher = cell.teacher = Deep(layers=9).requires_grad_(False)
        optimizer = adamw(model)
        for x, _ in batches(5, 6, 7):
            output = model(x)
            with torch.no_grad():
                wanted = teacher(x)
            F.mse_loss(output, 2 * wanted).backward()
            optimizer.step()
            optimizer.zero_grad()
        return teacher.state_dict()

    run, _ = assert_runs_like_the_plain_cell(Deep, cell, **place)
    assert sum(run.plan.balance) == 10 + 11
    if place.get("memory") and place.get("devices") == "cpu":
        assert offloading.in_files(cell.teacher.parameters()) > 200_000


def test_a_gan_with_two_optimizers_and_a_gradient_penalty(place):
    def cell(generator):
        critic = nn.Sequential(nn.Linear(4, 64), offloading.Layer(), nn.Linear(64, 1)).double()
        optimizers = adamw(generator), adamw(critic)
        for x, _ in batches(5, 6):
            fake = generator(x)
            (slope,) = torch.autograd.grad(
                critic(point := fake.detach().requires_grad_()).sum(), point, create_graph=True
            )
            optimizers[1].zero_grad()
            (critic(fake.detach()).mean() + slope.square().mean()).backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            (-critic(fake).mean()).backward()
            optimizers[0].step()
        return critic.state_dict()

    run, _ = assert_runs_like_the_plain_cell(Deep, cell, **place)
    assert len(run.losses) == 2


def test_a_retained_graph_and_gradients_by_autograd_grad(place):
    def cell(model):
        ((x, y),) = batches(5)
        (loss := F.cross_entropy(model(x), y)).backward(retain_graph=True)
        found = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        loss.backward()
        cell.weights = list(model.parameters())
        return [each.to("cpu") for each in found], [each.grad.to("cpu") for each in model.parameters()]

    assert_runs_like_the_plain_cell(Deep, cell, **place)
    assert all(each.grad is not None and each.grad.device == each.device for each in cell.weights)


class Checkpointed(Deep):
    def forward(self, x):
        x = self.first(x)
        for one, other in zip(self.layers[::2], self.layers[1::2], strict=True):
            x = checkpoint(lambda x, one=one, other=other: x + other(one(x)), x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing_across_a_cut(place, reentrant):
    def build():
        model = Checkpointed(layers=10)
        model.reentrant = reentrant
        return model

    assert_runs_like_the_plain_cell(build, loop, **place)


def test_layers_that_are_added_frozen_or_moved_in_the_cell(place):
    def cell(model):
        first = loop(model.to("cpu"))
        model.layers.append(copy.deepcopy(Deep().layers[0]))
        model.layers[1].requires_grad_(False)
        return first, loop(model.cpu().double())

    assert_runs_like_the_plain_cell(Deep, cell, **place)


def test_a_checkpoint_is_saved_and_resumed_in_the_cell(place, tmp_path):
    def cell(model):
        optimizer = adamw(model)
        loop(model, lambda _: optimizer)
        torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "saved.pt")
        loop(model, lambda _: optimizer)
        weights, state = torch.load(tmp_path / "saved.pt", map_location="cpu", weights_only=False)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        torch.save(None, tmp_path / "saved.pt")
        return loop(model, lambda _: optimizer)

    if "cpu:0" in place.get("devices", ()):
        pytest.skip("the fake devices' tensors can't be pickled")
    assert_runs_like_the_plain_cell(Deep, cell, **place)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(8192, 4), nn.Linear(4, 8192)
        self.double()

    def forward(self, ids):
        return self.head(self.embedding(ids))


def test_logits_that_do_not_fit_are_right_even_after_the_update():
    def cell(model):
        optimizer, ids = torch.optim.SGD(model.parameters(), 10), torch.arange(300).view(3, 100)
        logits = model(ids)
        F.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
        optimizer.step()
        cell.kind = type(logits)
        return logits.detach()[:, :3]

    assert_runs_like_the_plain_cell(Words, cell, memory="12MB", devices="cpu")
    assert cell.kind is not torch.Tensor


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def swapped_in(model, ids):
    with torch.no_grad():
        logits = model(ids)
        model.head.weight.data[5].mul_(-3)
    return logits.argmax(-1), logits[0, :2] + 0


@pytest.mark.parametrize(
    "use",
    [
        swapped_in,
        lambda model, ids: Doubled.apply(model(ids)).square().mean().backward(),
        lambda model, ids: checkpoint(F.cross_entropy, model(ids)[0], ids[0], use_reentrant=False).backward(),
    ],
)
def test_other_uses_of_logits_that_do_not_fit(use):
    def cell(model):
        return use(model, torch.arange(100).view(2, 50)), [each.grad for each in model.parameters()]

    assert_runs_like_the_plain_cell(Words, cell, memory="12MB", devices="cpu")


def test_a_hook_on_logits_that_the_loss_has_not_used_is_refused():
    def cell(model):
        logits = model(ids := torch.arange(100))
        loss = F.cross_entropy(logits, ids)
        logits.register_hook(lambda gradient: 3 * gradient)
        loss.backward()
        sgd(model).step()

    with pytest.raises(RuntimeError, match='Use `recompute="never"`'):
        assert_runs_like_the_plain_cell(Words, cell, memory="22MB", devices="cpu")
    assert_runs_like_the_plain_cell(Words, cell, memory="40MB", devices="cpu", recompute="never")


def test_a_moving_average_of_the_weights_and_a_penalty_on_them(place):
    def cell(model):
        first, second = ([each.detach().clone() for each in model.parameters()] for _ in range(2))
        optimizer = adamw(model)
        for x, y in batches(5, 6):
            penalty = sum(each.square().sum().view(1) for each in model.parameters())
            (F.cross_entropy(model(x), y) + penalty.to("cpu") / 100).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(first, list(model.parameters()), 0.1)
                for average, weight in zip(second, model.parameters(), strict=True):
                    average.lerp_(weight, 0.1)
        return first, second

    assert_runs_like_the_plain_cell(Deep, cell, **place)


def test_a_gradient_toward_a_weight_that_has_moved_since_is_refused(monkeypatch):
    def cell(model):
        x, y = next(iter(batches(1, 6)))
        penalty = sum(each.square().sum() for each in model.parameters())
        return torch.autograd.grad(F.cross_entropy(model(x), y) + penalty, list(model.parameters()))

    with pytest.raises(ValueError, match="Compute it after the call"):
        assert_runs_like_the_plain_cell(Deep, cell, **options_for("two fakes", None, monkeypatch))


def test_what_a_hook_appends_in_a_recomputation_is_taken_back():
    def cell(model):
        seen = []
        model.layers[2].inner[0].register_forward_hook(lambda _, __, output: seen.append(output.detach().mean()))
        loop(model)
        return seen

    assert_runs_like_the_plain_cell(Deep, cell, devices="cpu", recompute="always")


def test_functional_call_as_in_meta_learning(on_cpu):
    def cell(model):
        optimizer, weights = adamw(model), dict(model.named_parameters())
        for x, y in batches(5, 6):
            slopes = torch.autograd.grad(F.cross_entropy(model(x), y), list(weights.values()), create_graph=True)
            adapted = {name: weight - slope / 10 for (name, weight), slope in zip(weights.items(), slopes, strict=True)}
            F.cross_entropy(torch.func.functional_call(model, adapted, x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_runs_like_the_plain_cell(Deep, cell, **on_cpu)


def test_an_interrupt_in_a_weak_references_callback_is_not_lost():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), dlnb.pipelined(mlp(), progress=False):
        reference = weakref.ref(nn.Identity(), interrupt)
        gc.collect()
        for _ in range(6000):
            threading.Event().wait(0.01)
    assert reference() is None


def test_chunks_let_a_large_batch_fit_and_the_loss_sees_all_of_it():
    def cell(model):
        ((x, _),), optimizer = batches(300), sgd(model)
        torch.cdist(output := model(x), output + 1).mean().backward()
        optimizer.step()

    def build():
        return Deep(middle=lambda: [nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 64)], layers=6)

    with pytest.raises(ValueError, match=r"this batch needs at least .* `chunks=4`"):
        assert_runs_like_the_plain_cell(build, cell, memory="9MB", devices="cpu")
    assert_runs_like_the_plain_cell(build, cell, memory="9MB", devices="cpu", chunks=4)


class Mixing(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


@pytest.mark.parametrize(("middle", "reason"), [(Mixing, "depends on the other rows"), (nn.BatchNorm1d, "BatchNorm")])
def test_a_layer_that_mixes_rows_is_not_chunked(middle, reason):
    def build():
        return Deep(middle=lambda: [middle(64, 64) if middle is Mixing else middle(64)])

    assert reason in assert_runs_like_the_plain_cell(build, loop, devices="cpu", chunks=3)[1]


def test_check(place):
    _, text = assert_runs_like_the_plain_cell(Deep, loop, check=True, **place)
    assert "Check passed" in text


def test_check_leaves_dropout_and_batch_norm_as_they_were():
    assert_runs_like_the_plain_cell(with_dropout, loop, check=True, memory=TIGHT, devices="cpu")


def test_check_finds_wrong_gradients(monkeypatch):
    add = OffloadedGradients.add
    monkeypatch.setattr(OffloadedGradients, "add", lambda own, w, g, hold: add(own, w, 1.01 * g, hold))
    with pytest.raises(ValueError, match="The check failed"):
        assert_runs_like_the_plain_cell(Deep, loop, check=True, memory=TIGHT, devices="cpu")


def test_a_recomputation_that_goes_another_way_is_an_error():
    noise = iter(range(1, 1000))

    class Noisy(nn.Module):
        def forward(self, x):
            return x * torch.tensor(float(next(noise)))

    block = dlnb.pipelined(model := Deep(middle=lambda: [Noisy()]), devices="cpu", recompute="always", progress=False)
    with pytest.raises(RuntimeError, match="gives another result when it is run again"), block:
        loop(model)
    assert_same(model, Deep(middle=lambda: [Noisy()]), 0)


def patched_things():
    owners = [nn.Module, nn.Parameter, torch.autograd, torch.utils.checkpoint, torch.amp.GradScaler]
    owners += [torch.Tensor, torch.autograd.Function]
    hooks = [
        value for module in (nn.modules.module, torch.optim.Optimizer.step.__globals__) for value in _tables(module)
    ]
    return [dict(vars(owner)) for owner in owners], torch.load, hooks, {each.name for each in threading.enumerate()}


def _tables(module):
    names = module if isinstance(module, dict) else vars(module)
    return [dict(table) for name, table in names.items() if name.startswith("_global") and isinstance(table, dict)]


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, ZeroDivisionError])
def test_nothing_is_left_afterwards(place, error):
    def fail(*_):
        if error and len(run.losses) == 2:
            raise error

    loop(Deep())
    model, before = Deep(), patched_things()
    attributes = [set(vars(each)) for each in (*model.modules(), *model.parameters())]
    hook = model.layers[5].register_forward_hook(fail)
    with pytest.raises(error) if error else nullcontext(), dlnb.pipelined(model, progress=False, **place) as run:
        loop(model)
    hook.remove()
    assert run.status == {None: "finished", KeyboardInterrupt: "interrupted", ZeroDivisionError: "failed"}[error]
    assert patched_things() == before and [set(vars(e)) for e in (*model.modules(), *model.parameters())] == attributes
    assert not torch._C._len_torch_function_stack() and torch.is_grad_enabled()
    assert not run.optimizer._optimizer_step_pre_hooks and not run.optimizer._optimizer_step_post_hooks
    twin = Deep()
    twin.load_state_dict(model.state_dict())
    model.zero_grad()
    assert_same(loop(model), loop(twin))


def test_stop_interrupts_the_loop_after_a_whole_step():
    loop(plain := Deep(), data=batches(5, 7))
    block = dlnb.pipelined(model := Deep(), memory=TIGHT, devices="cpu", progress=False)
    with pytest.raises(KeyboardInterrupt), block as run:
        run.stop()
        loop(model)
    assert_same(model, plain)


def test_a_model_is_not_kept_alive():
    with dlnb.pipelined(model := Deep(), memory=TIGHT, devices="cpu", progress=False), torch.no_grad():
        model(batches(3)[0][0])
    reference = weakref.ref(model.layers[0])
    del model
    gc.collect()
    assert reference() is None


def test_a_backward_pass_after_the_block_has_ended():
    ((x, y),), plain = batches(9), Deep()
    with dlnb.pipelined(model := Deep(), memory=TIGHT, devices="cpu", recompute="always", progress=False):
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    F.cross_entropy(plain(x), y).backward()
    assert_same(*([each.grad for each in own.parameters()] for own in (model, plain)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "50kB"}, "No plan fits: `memory` is 50 kB, and the largest layer needs at least"),
        ({"memory": TIGHT, "offload": False}, "leave `offload` out"),
        ({"balance": ["layers.44"]}, "no such module"),
        ({"balance": [2, 2]}, "adds up to 4"),
        ({"recompute": "except_last"}, '"always" or "never"'),
    ],
)
def test_refusals_change_nothing(options, message):
    model = Deep()
    with pytest.raises(ValueError, match=message), dlnb.pipelined(model, devices="cpu", progress=False, **options):
        loop(model)
    assert_same(model, Deep(), 0)


def test_one_at_a_time_and_a_model_that_is_never_called():
    with pytest.warns(UserWarning, match="was not called"), dlnb.pipelined(model := mlp(), progress=False):
        with pytest.raises(RuntimeError, match="already on"), dlnb.pipelined(mlp()):
            pass
        with pytest.raises(RuntimeError, match="Another run is training this model"):
            dlnb.fit(model, batches(), loss="cross_entropy", progress=False)
