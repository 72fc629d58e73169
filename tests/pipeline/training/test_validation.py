import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.plain import assert_same, batches, both_engines, every_layout, fit, mlp

VAL = batches(9, 2, 6, seed=7)
X, Y = map(torch.cat, zip(*VAL, strict=True))


@every_layout
@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(reduction="sum"),
        nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.1, 2]).double(), ignore_index=2),
        lambda output, target: -output.log_softmax(1).gather(1, target[:, None]).mean(),
    ],
    ids=["mean", "sum", "weighted", "own"],
)
@both_engines
def test_loss_and_accuracy_are_those_of_all_rows_in_eval_mode(layout, loss):
    model = mlp(nn.Dropout(0.5))
    last = fit(model, batches(), loss=loss, val=VAL, **layout).history[-1]
    output, counted = model.eval()(X), getattr(loss, "ignore_index", -100) != Y
    assert_same(last["val_loss"], loss(output, Y).item())
    assert_same(last["val_accuracy"], (output.argmax(1) == Y)[counted].double().mean().item())


def test_a_function_that_ignores_a_label_leaves_it_out_of_the_accuracy():
    model = mlp()
    run = fit(model, batches(), val=VAL, loss=lambda o, y: nn.functional.cross_entropy(o, y, ignore_index=0))
    assert_same(run.history[-1]["val_accuracy"], (model(X).argmax(1) == Y)[Y != 0].double().mean().item())


def test_a_binary_classifier_has_an_accuracy_and_a_regression_none():
    target = (Y > 1).double()[:, None]
    model, data = mlp(outputs=1), [(X, target)]
    last = fit(model, data, loss="bce_with_logits", val=data).history[-1]
    assert_same(last["val_accuracy"], ((model(X) > 0) == target).double().mean().item())
    assert list(fit(model, data, loss="mse", val=data).history[-1]) == [
        "step",
        "epoch",
        "loss",
        "lr",
        "grad_norm",
        "val_loss",
    ]


@pytest.mark.parametrize(
    ("options", "validated"),
    [
        ({"epochs": 2}, [3, 6]),
        ({"steps": 7}, [3, 6, 7]),
        ({"steps": 7, "epochs": 2, "val_every": 4}, [4, 6]),
        ({"steps": 4, "epochs": 2, "val_every": "0.001ms"}, [1, 2, 3, 4]),
        ({"epochs": 2, "val_every": "1h"}, [6]),
    ],
)
def test_when_it_validates_and_ends(options, validated):
    frame = pd.DataFrame(fit(mlp(), batches(), val=VAL, **options).history)
    assert list(frame.dropna().step) == validated
    assert list(frame.epoch) == [1, 1, 1, 2, 2, 2, 3][: validated[-1]]


def test_validating_changes_nothing_in_the_training():
    def train(**options):
        torch.manual_seed(3)
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5))
        fit(model, DataLoader(TensorDataset(X, Y), 6, shuffle=True), epochs=3, stages=2, **options)
        return model

    assert_same(train(val=DataLoader(TensorDataset(X, Y), 4, shuffle=True), val_every=2), train(), 0)


@both_engines
def test_a_plateau_scheduler_hears_the_validation_loss():
    def plateau(optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    history = fit(mlp(), batches(), epochs=6, lr=0.1, val=VAL, lr_scheduler=plateau, lr_every="val").history
    oracle = plateau(torch.optim.SGD(mlp().parameters(), 0.1))
    for record in history:
        assert record["lr"] == oracle.optimizer.param_groups[0]["lr"]
        if "val_loss" in record:
            oracle.step(record["val_loss"])
    assert history[-1]["lr"] < 0.1


def test_numpy_arrays_are_batched_and_every_row_is_seen_once_an_epoch():
    seen = []

    def prepare(batch):
        seen.extend(batch[0][:, 0].tolist())
        return batch

    model = mlp().float()
    run = fit(model, (X.numpy(), Y.int().numpy()), batch_size=5, epochs=2, prepare=prepare)
    assert len(run.losses) == 8
    assert sorted(seen[:17]) == sorted(seen[17:]) == sorted(X[:, 0].tolist())
    assert seen[:17] != seen[17:]
