"""A run changes its plan before it crosses the budget, or when a GPU has run out, and its result stays the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb
from dlnb.pipeline.memory import budget
from dlnb.pipeline.memory.batch_sizes import FittingSizes
from dlnb.pipeline.memory.guard import MemoryGuard, Overflow
from tests.support import fake_devices
from tests.support.plain import Apply, assert_same, batches, fit, mlp, plain_loop, sgd
from tests.support.plain import assert_trains_like_the_plain_loop as check


def wide(*middle):
    layers = (nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(6))
    torch.manual_seed(0)
    return mlp(*middle, *layers)


def test_longer_batches_get_recomputation_and_then_chunks(capsys):
    plans, data = [], batches(16, 300, 16, 3000, 300)
    run = check(wide(), data, memory="1500kB", callbacks=[lambda run, _: plans.append(run.plan)], progress=True)
    assert [(plan.chunks > 1, plan.recompute) for plan in plans[:3]] == [(False, "never"), *[(False, "always")] * 2]
    assert plans[3] == plans[4] == run.plan and run.plan.chunks > 1
    assert "From step 4 on, the plan is" in capsys.readouterr().out


def test_a_resume_after_a_change_of_plan_has_the_same_dropout(tmp_path):
    data, options = batches(16, 3000, 40, 40), {"memory": "1500kB", "seed": 1}
    unbroken, resumed = wide(nn.Dropout()), wide(nn.Dropout())
    fit(unbroken, data, **options)
    fit(wide(nn.Dropout()), data, steps=2, save=tmp_path, **options)
    fit(resumed, data, save=tmp_path, resume=True, **options)
    assert_same(resumed, unbroken)


class Counting(nn.BatchNorm1d):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def test_a_step_that_was_given_up_leaves_no_trace_in_buffers_or_counters():
    model = wide(Counting(8))
    assert check(model, batches(16, 300, 300), memory="1500kB").plan.recompute == "always"
    assert model[2].calls == model[2].num_batches_tracked == 3


def test_a_first_batch_that_nothing_fits_is_not_lost():
    data, model = iter(batches(3000, 8)), wide(nn.BatchNorm1d(8))
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="No exact plan fits"):
        fit(model, data, memory="1500kB")
    assert_same(model, before, 0)
    assert len(fit(model, data).losses) == 2


def test_one_operation_that_cannot_fit_is_never_run_and_the_error_has_the_amount():
    model = mlp(Apply(lambda x: (x[:, None] * x.new_ones(()).expand(10**10, 1)).mean(1)))
    with pytest.raises(ValueError, match=r"No plan fits: .* 1 row needs at least [\d.]+ TB"):
        fit(model, batches(4))


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_a_large_validation_batch_is_cut_into_chunks(norm):
    rows, val = [], batches(20_000)
    model = wide(norm(8))
    model[-1].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    run = fit(model, batches(16), val=val, memory="1500kB")
    assert run.plan.chunks == 1 and max(rows) < 2000
    assert_same(run.history[-1]["val_loss"], F.cross_entropy(model.eval()(val[0][0]), val[0][1]).item())


def test_a_validation_that_mixes_rows_is_not_cut():
    with pytest.raises(ValueError, match="A batch of `val` needs at least .* mixes the rows"):
        fit(wide(Apply(lambda x: x - x.mean(0))), batches(16), val=batches(20_000), memory="1500kB")


@pytest.mark.parametrize("devices", [["cpu:0"], ["cpu:0", "cpu:1"]])
def test_a_device_that_runs_out_gets_a_smaller_plan_and_each_update_happens_once(devices, monkeypatch):
    fake_devices.install(monkeypatch)
    fake_devices.capacity.update(dict.fromkeys(devices, 1_200_000 // len(devices)))
    model, reference, data = wide(Counting(8)), wide(Counting(8)), batches(16, 250, 250)
    optimizer, updates = sgd(model), []
    optimizer.register_step_post_hook(lambda *_: updates.append(None))
    balance = {"balance": [6, 6]} if len(devices) > 1 else {}  # The planner's would depend on the layers' times.
    run = fit(model, data, optimizer=optimizer, devices=devices, **balance)
    assert (run.plan.recompute, len(updates)) == ("always", 3)
    assert_same(run.losses, plain_loop(reference, data, F.cross_entropy, sgd(reference)))
    assert_same(model, reference)


def test_if_no_plan_is_small_enough_for_a_device_its_own_error_is_raised(monkeypatch):
    fake_devices.install(monkeypatch)
    fake_devices.capacity["cpu:0"] = 400_000
    with pytest.raises(torch.OutOfMemoryError, match="To hold fewer activations"):
        fit(wide(nn.BatchNorm1d(8)), batches(16, 3000), devices=["cpu:0"])
    assert len(dlnb.last_run().losses) == 1


@pytest.mark.parametrize(
    "grow",
    [
        lambda: F.linear(torch.ones(500, 2), torch.ones(400, 2)),
        lambda: torch.ones(5, 100, 2) @ torch.ones(2, 400),
        lambda: torch.addmm(torch.ones(400), torch.ones(500, 2), torch.ones(2, 400)),
        lambda: F.embedding(torch.zeros(500, dtype=torch.int64), torch.ones(1, 400)),
        lambda: F.conv2d(torch.ones(5, 1, 20, 20), torch.ones(400, 1, 1, 1), stride=2),
        lambda: torch.ones(500, 1) - torch.ones(400),
        lambda: torch.einsum("...id,...jd->...ij", torch.ones(5, 100, 1), torch.ones(5, 400, 1)),
        lambda: torch.cdist(torch.ones(500, 1), torch.ones(400, 1)),
        lambda: torch.ones(500, 1).repeat(1, 400),
        lambda: torch.ones(500, 1).expand(500, 400).contiguous(),
        lambda: F.interpolate(torch.ones(1, 1, 5, 4), scale_factor=100.0),
        lambda: F.conv_transpose2d(torch.ones(1, 1, 5, 4), torch.ones(1, 1, 100, 100), stride=100),
        lambda: torch.ones(1, 400)[torch.zeros(500, dtype=torch.int64)],
        lambda: torch.outer(torch.ones(500), torch.ones(400)),
        lambda: torch.rand(500, 400),
        lambda: F.one_hot(torch.zeros(500, dtype=torch.int64), 200),
    ],
)
def test_the_guard_knows_a_results_size_beforehand(grow):
    with pytest.raises(Overflow) as caught, (guard := MemoryGuard(500_000, [])):
        grow()
    assert (
        guard._live < 100_000
        and guard.take_largest() == grow().nbytes
        and caught.value.needed == pytest.approx(4 * 800_000, rel=0.02)
    )


def test_a_longer_row_counts_with_its_square():
    sizes = FittingSizes()
    sizes.add(torch.ones(8, 10), 8, 2, spare=4)
    fits = [sizes.include(torch.ones(rows, length), rows, 2) for rows, length in [(32, 10), (34, 10), (8, 20), (8, 21)]]
    assert fits == [True, False, True, False]


def test_weights_that_are_mapped_from_a_file_count_once(tmp_path):
    torch.save(nn.Linear(4096, 4096, bias=False).state_dict(), tmp_path / "weights.pt")
    weight = nn.Parameter(torch.load(tmp_path / "weights.pt", mmap=True)["weight"])
    counted = budget.Budget(None, [weight.device], lambda: [weight])
    assert counted.used(weight.device) == pytest.approx(weight.nbytes, rel=0.1)
    weight.detach().add_(1)
    counted.before_update()
    assert counted.used(weight.device) == pytest.approx(weight.nbytes, rel=0.1)


def test_layers_that_a_callback_unfreezes_get_a_new_plan():
    model, plans = wide().requires_grad_(False), []
    optimizer = torch.optim.SGD(model[-1].requires_grad_().parameters(), 0.1)

    def unfreeze(run, logs):
        plans.append(run.plan.recompute)
        model.requires_grad_(logs["step"] >= 2)[-1].requires_grad_()

    fit(model, batches(300, 300, 300), optimizer=optimizer, memory="1500kB", callbacks=[unfreeze])
    assert plans == ["never", "never", "always"]
