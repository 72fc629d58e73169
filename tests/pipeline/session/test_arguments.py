"""Bad arguments are refused before training, with the cause, and with nothing changed."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LinearLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

import dlnb
from tests.support.plain import assert_same, batches, fit, mlp, sgd

X, Y = batches(11)[0]
VALUES = [
    ({"balance": [2, 2]}, "adds up to 4, and the model has 5 layers"),
    ({"balance": [5, 0]}, "`balance` must be a whole number, 1 or more"),
    ({"balance": [6, -1]}, "`balance` must be a whole number, 1 or more"),
    ({"balance": [2.5, 2.5]}, "`balance` must be a whole number"),
    ({"balance": []}, "needs one or more"),
    ({"balance": [2, 3], "stages": 3}, "`balance` has 2 stages, and `stages` is 3"),
    ({"stages": 6}, "only 5 layers"),
    ({"chunks": 0}, "`chunks` must be a whole number, 1 or more"),
    ({"schedule": "1f1"}, "Did you mean 1f1b"),
    ({"recompute": "except-last"}, "Did you mean except_last"),
    ({"precision": "bfloat16"}, "Did you mean bf16"),
    ({"devices": "cuda:99"}, "this machine has only"),
    ({"devices": "gpu"}, "no device"),
    ({"data": []}, "`data` is empty"),
    ({"data": iter([])}, "`data` is empty"),
    ({"data": (X[:0], Y[:0]), "batch_size": 4}, "`data` is empty"),
    ({"data": TensorDataset(X[:0], Y[:0]), "batch_size": 4}, "`data` is empty"),
    ({"data": DataLoader(TensorDataset(X, Y), 12, drop_last=True)}, "`data` is empty"),
    ({"data": [(X[:0], Y[:0])]}, "no rows"),
    ({"data": (X, Y[:9]), "batch_size": 4}, "different lengths: 11, 9"),
    ({"data": (X, Y)}, "give `batch_size`"),
    ({"data": TensorDataset(X, Y)}, "give `batch_size`"),
    ({"batch_size": 4}, "Leave `batch_size` out"),
    ({"data": iter(batches()), "epochs": 2}, "one-shot iterator, and `epochs` is 2"),
    ({"val": []}, "`val` is empty"),
    ({"val": iter(batches()), "epochs": 2}, "`val` is a one-shot iterator"),
    ({"val_every": 5}, "needs `val`"),
    ({"val": batches(), "val_every": "often"}, "a number of steps, epoch, or a duration"),
    ({"lr_every": "val"}, "needs `val`"),
    ({"epochs": 0}, "`epochs` must be a whole number, 1 or more"),
    ({"steps": 2.5}, "`steps` must be a whole number"),
    ({"clip": -1}, "above zero"),
    ({"lr": math.nan}, "finite number"),
    ({"seed": -1}, "0 or more"),
    ({"loss": None}, "Say which loss"),
    ({"loss": "crossentropy"}, "Did you mean cross_entropy"),
    ({"loss": nn.CrossEntropyLoss(reduction="none")}, "reduction='none'"),
    ({"loss": lambda output, _: output}, r"returned the shape \(\d+, 4\)"),
    ({"optimizer": "adamv"}, "Did you mean adam"),
    ({"optimizer": sgd(mlp())}, "made for another model"),
    ({"optimizer": torch.optim.LBFGS}, "needs a closure"),
    ({"lr_scheduler": LinearLR(sgd(mlp()))}, "made for another optimizer"),
    ({"lr_scheduler": ReduceLROnPlateau}, "follows validation"),
    ({"best": "min:val_loss"}, "`best` needs `val`"),
    ({"patience": 2}, "`patience` needs `val`"),
    ({"metrics": {"m": max}}, "`metrics` needs `val`"),
    ({"val": batches(), "best": "val_loss"}, "min:NAME or max:NAME"),
    ({"val": batches(), "best": "max:dise", "metrics": {"dice": max}}, "Did you mean dice"),
    ({"val": lambda model: {}, "metrics": {"m": max}}, "`val` is a function"),
    ({"memory": "lots"}, "not a size"),
    ({"memory": 8}, "Give it a unit"),
    ({"balance": ["9"]}, "no such module"),
    ({"balance": ["3", "1"]}, "doesn't begin after the stage before it"),
    ({"resume": True}, "`resume` needs `save`"),
    ({"save_every": 5}, "needs `save`"),
    ({"save": "s3://bucket/run"}, "a folder on this machine"),
    ({"progress": "plan"}, "Did you mean plain"),
    ({"model": mlp().requires_grad_(False)}, "nothing to train"),
]
TYPES = [
    ({"data": X}, "`data` is a Tensor"),
    ({"data": [X]}, r"must be \(\*inputs, target\) or a mapping; got a Tensor"),
    ({"data": [{"x": X, "y": Y}]}, "labels or target, for `loss`; got the keys x, y. Give `prepare`"),
    ({"balance": 5}, "lists the number of layers"),
    ({"epochs": "3"}, "must be a whole number"),
    ({"loss": nn.MSELoss}, r"Pass an instance: MSELoss\(\)"),
    ({"loss": torch.tensor(1.0)}, "a variable may be hiding the name"),
    ({"callbacks": [3]}, "function.run, logs"),
    ({"val": batches(), "metrics": {"m": 3}}, "`metrics` must be"),
    ({"prepare": 3}, r"function\(batch\)"),
    ({"lr_scheduler": 3}, "must be a scheduler"),
    ({"background": "yes"}, "True or False"),
]


@pytest.mark.parametrize(
    ("kind", "change", "words"), [(ValueError, *case) for case in VALUES] + [(TypeError, *case) for case in TYPES]
)
def test_refused(kind, change, words):
    call = {"model": mlp(), "data": batches(), **change}
    before = copy.deepcopy(call["model"])
    with pytest.raises(kind, match=words) as caught:
        fit(**call)
    assert isinstance(caught.value, dlnb.Error)
    assert_same(call["model"], before, 0)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (mlp, "must be a torch.nn.Module"),
        (nn.Sequential(nn.LazyLinear(4)), "Call the model on one batch first"),
        (mlp().to("meta"), "Load the weights first"),
    ],
)
def test_a_model_without_weights(model, words):
    with pytest.raises(dlnb.Error, match=words):
        fit(model, batches())


def test_a_rate_beside_an_optimizer():
    model = mlp()
    with pytest.raises(ValueError, match="beside an optimizer object"):
        fit(model, batches(), optimizer=sgd(model), lr=0.1)


def test_a_refused_call_takes_no_batch_and_leaves_the_rate_and_the_last_run():
    model, data, last = mlp(), iter(batches()), dlnb.last_run()
    optimizer = sgd(model)
    for mistake in ({"balance": [1, 1]}, {"epochs": 2}, {"val": []}):
        with pytest.raises(ValueError):
            fit(model, data, optimizer=optimizer, lr_scheduler=LinearLR, **mistake)
    assert optimizer.state_dict() == sgd(model).state_dict()
    assert (len(list(data)), dlnb.last_run()) == (3, last)
