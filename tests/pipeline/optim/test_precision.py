import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.plain import Apply, assert_same, batches, both_engines, fit, mlp, sgd

DATA = [(x.float(), y) for x, y in batches(*[12] * 10)]
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def steep(output, target):
    """Overflows in float16 until the scale has been halved a few times."""
    return 40 * F.cross_entropy(output, target)


def mixed_loop(model, precision, loss=F.cross_entropy, clip=math.inf):
    """torch's own recipe. Returns the losses, and the steps that it skipped."""
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    losses, skipped = [], 0
    for x, y in DATA:
        optimizer.zero_grad()
        with torch.autocast("cpu", TYPES[precision]):
            value = loss(model(x), y)
        scale = scaler.get_scale()
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        losses.append(value.item())
        skipped += scaler.get_scale() < scale
    return losses, skipped


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize(("chunks", "tolerance"), [(1, 1e-6), (3, 5e-3)])
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_every_stage_runs_under_autocast_as_in_torchs_recipe(precision, chunks, tolerance, recompute):
    seen = set()
    model = mlp(Apply(lambda x: (seen.add(x.dtype), x)[1])).float()
    reference = copy.deepcopy(model)
    options = {"precision": precision, "balance": [1, 2, 3], "chunks": chunks, "recompute": recompute}
    run = fit(model, DATA, optimizer=sgd(model), val=DATA[:1], **options)
    assert seen == {TYPES[precision]}
    assert_same(run.losses, mixed_loop(reference, precision)[0], tolerance)
    assert_same(model, reference, tolerance)


@both_engines
def test_fp16_skips_the_steps_that_torchs_scaler_skips_and_clips_unscaled_gradients(capsys):
    model, reference = mlp().float(), mlp().float()
    losses, skipped = mixed_loop(reference, "fp16", steep, clip=2)
    run = fit(
        model, DATA, loss=steep, optimizer=sgd(model), precision="fp16", clip=2, stages=2, chunks=1, progress=True
    )
    assert 1 < skipped < 9
    assert f"fp16 overflowed in {skipped} steps" in capsys.readouterr().out
    assert_same(run.losses, losses, 1e-5)
    assert_same(model, reference, 1e-5)


@pytest.mark.parametrize("how", ["resume", "second call"])
def test_the_scale_carries_on(tmp_path, how):
    unbroken, model = mlp().float(), mlp().float()
    options = {"loss": steep, "precision": "fp16", "stages": 2, "chunks": 2}
    fit(unbroken, DATA, **options)
    first = fit(model, DATA, steps=5, save=tmp_path, **options)
    if how == "resume":
        fit(model, DATA, save=tmp_path, resume=True, **options)
    else:
        fit(model, DATA[5:], optimizer=first.optimizer, **options)
    assert_same(model, unbroken, 0)


def test_an_overflow_that_no_scale_cures_stops_the_run():
    model = mlp(Apply(lambda x: x + (0 * x).sqrt())).float()
    with pytest.raises(FloatingPointError, match="gradient of 0.weight is not finite at step 25"):
        fit(model, DATA, steps=100, precision="fp16")
    assert_same(model, mlp(nn.Identity()).float(), 0)


def test_a_nan_loss_is_no_overflow():
    with pytest.raises(FloatingPointError, match="loss is nan at step 1"):
        fit(mlp().float(), [(DATA[0][0] * math.nan, DATA[0][1])], precision="fp16")


def test_half_weights_and_an_outer_autocast_are_refused():
    with pytest.raises(ValueError, match="needs float32 weights"):
        fit(mlp().half(), DATA, precision="fp16")
    with torch.autocast("cpu"), pytest.raises(ValueError, match="Give `precision` instead"):
        fit(mlp().float(), DATA)
