"""Metrics, validation by a function, the best weights, patience and callbacks."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import dlnb
from tests.support import zoo
from tests.support.plain import assert_same, batches, both_engines, fit, mlp, plain_loop, sgd

VAL = batches(9, 2, 6, seed=7)
X, Y = map(torch.cat, zip(*VAL, strict=True))


def after(steps):
    model = mlp()
    plain_loop(model, (batches() * steps)[:steps], F.cross_entropy, sgd(model))
    return model


def train(scores, model=None, **options):
    """Validates after every step, with a score for each."""
    model = mlp(seed=1) if model is None else model
    val = lambda _: {"score": scores[len(dlnb.last_run().losses) - 1]}  # noqa: E731
    options = {"steps": len(scores), "val_every": 1, "best": "min:score", "stages": 2, "chunks": 2} | options
    return model, fit(model, batches(), optimizer=sgd(model), val=val, **options)


@both_engines
def test_metrics_are_those_of_all_rows():
    model = mlp()
    metrics = {
        "top2": lambda output, y: (output.topk(2).indices == y[:, None]).any(1).double().mean(),
        "f1": torchmetrics.F1Score("multiclass", num_classes=4, average="macro"),
        "recall": torchmetrics.Recall("multiclass", num_classes=4, average=None),
    }
    last = fit(model, batches(), epochs=2, val=VAL, metrics=metrics, stages=2, chunks=3).history[-1]
    assert_same(last["top2"], metrics["top2"](model(X), Y).item())
    assert_same(
        last["f1"], torchmetrics.functional.f1_score(model(X), Y, "multiclass", num_classes=4, average="macro").item()
    )
    assert {"val_loss", "recall_0", "recall_3"} < set(last)


@both_engines
def test_an_own_loss_is_validated_over_all_labelled_tokens():
    model, val = zoo.Writer().double(), zoo.texts([(5, 9), (3, 9)], seed=4)
    run = fit(model, zoo.texts(), loss=None, val=val, chunks=2)
    together = {name: torch.cat([batch[name] for batch in val]) for name in val[0]}
    assert_same(run.history[-1]["val_loss"], model(**together).item())


def test_a_function_gets_the_model_in_eval_mode_and_its_draws_change_nothing():
    def val(model):
        assert not model.training and not torch.is_grad_enabled()
        return {"loss": F.cross_entropy(model(X), Y), "noise": torch.rand(())}

    def losses(**options):
        torch.manual_seed(0)
        model = mlp(nn.Dropout(0.5))
        prepare = lambda batch: (batch[0] + torch.rand(()), batch[1])  # noqa: E731
        return model, fit(model, batches(), epochs=2, prepare=prepare, stages=2, chunks=2, **options)

    model, run = losses(val=val, callbacks=[lambda *_: torch.rand(())])
    assert run.losses == losses()[1].losses
    assert_same(run.history[-1]["val_loss"], F.cross_entropy(model.eval()(X), Y).item())


@pytest.mark.parametrize(
    ("scores", "options", "status", "steps", "best"),
    [
        ([3, 1, 2, 2, 0], {"patience": 2}, "stopped", 4, 2),
        ([3, 1, 2, 0, 2], {"patience": 2}, "finished", 5, 4),
        ([3, 1, 1, 4], {}, "finished", 4, 2),
        ([3, 1, 4, 2], {"best": "max:score"}, "finished", 4, 3),
        ([math.nan, 5, math.nan], {}, "finished", 3, 2),
        ([9, 2, 9, 3, 1], {"val_every": 2}, "finished", 5, 5),
    ],
)
@both_engines
@pytest.mark.filterwarnings("ignore:score is nan")
def test_the_best_weights_are_restored_and_loaded(tmp_path, scores, options, status, steps, best):
    model, run = train(scores, save=tmp_path, **options)
    assert (run.status, len(run.losses)) == (status, steps)
    assert_same(model, after(best))
    assert_same(dlnb.load(tmp_path, mlp(seed=8)), model, 0)


@pytest.mark.parametrize("stop", range(1, 8))
def test_the_best_and_the_patience_survive_a_resume(tmp_path, stop):
    scores, options = [0, 5, 0, 2, 0, 3, 0, 4, 0, 0], {"patience": 2, "val_every": 2}
    expected = train(scores, **options)[1]
    train(scores, steps=stop, save=tmp_path, **options)
    model, run = train(scores, mlp(seed=8), save=tmp_path, resume=True, **options)
    assert (run.status, run.losses) == ("stopped", expected.losses)
    assert_same(model, after(4))


def test_a_resume_that_would_drop_the_best_weights_is_refused(tmp_path):
    train([1, 2], save=tmp_path)
    with pytest.raises(ValueError, match='Resume with `best="min:score"`'):
        train([1, 2, 3], save=tmp_path, resume=True, best=None)


@both_engines
def test_a_layer_that_is_thawed_after_the_best_step_goes_back_too():
    model = mlp()
    model[0].requires_grad_(False)
    first = copy.deepcopy(model[0])

    def thaw(run, logs):
        if logs["step"] == 2 and "loss" in logs:
            run.optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters())})
        elif logs["step"] == 3:
            assert not torch.equal(model[0].weight, first.weight)

    train([1, 2, 3], model, callbacks=[thaw])
    assert_same(model[0], first, 0)


@both_engines
def test_callbacks_hear_each_step_and_validation_and_can_stop_the_run():
    heard = []

    def listen(run, logs):
        heard.append(logs)
        if logs["step"] == 4:
            run.stop()

    run = fit(mlp(), batches(), epochs=5, val=VAL, callbacks=[listen], stages=2)
    assert (run.status, [logs["step"] for logs in heard]) == ("stopped", [1, 2, 3, 3, 4])
    assert [*heard[:2], heard[2] | heard[3], heard[4]] == run.history


def test_an_error_in_a_callback_keeps_the_step(tmp_path):
    model = mlp()
    with pytest.raises(ZeroDivisionError, match="in a callback, after step 2"):
        fit(model, batches(), optimizer=sgd(model), save=tmp_path, callbacks=[lambda _, logs: 1 / (logs["step"] - 2)])
    assert_same(dlnb.load(tmp_path, mlp(seed=3)), after(2))


def test_the_headline_and_the_repr_describe_the_weights_that_were_kept(capsys):
    run = train([3, 1, 2, 7], progress=True)[1]
    figures = f"best step 2, loss {run.losses[1]:.4g}, score 1"
    assert repr(run) == f"<Run finished: 4 steps, {figures}>"
    assert f"{figures}\n" in capsys.readouterr().out


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_run_that_is_cut_short_says_how_to_get_its_best_weights(tmp_path, error):
    def cut_short(run, logs):
        if logs["step"] == 4:
            raise error

    model = mlp()
    with pytest.raises(error, match=r"Step 2 was better, with score 1. dlnb.load\(dlnb.last_run\(\), model\)"):
        train([3, 1, 2, 2, 2], model, callbacks=[cut_short], save=tmp_path)
    assert_same(model, after(4))
    assert_same(dlnb.load(dlnb.last_run(), mlp(seed=8)), after(2))
    assert_same(dlnb.load(dlnb.last_run(), model), after(2))
    assert len(train([3, 1, 2, 2, 2], model, save=tmp_path, resume=True)[1].losses) == 5
    with pytest.raises(ValueError, match="holds no weights of its own"):
        dlnb.load(dlnb.last_run(), model)
