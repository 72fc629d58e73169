"""Every private name of torch that counting uses exists, and a release without one loses only what needs it."""

import pytest
import torch

from dlnb.core.errors import NotInstalled
from dlnb.core.private_names import PrivateNames
from dlnb.kernels.common import torch_internals
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.cuda import count, self_test
from tests.support.counting import in_new_python

GROUPS = {name: each for name, each in vars(torch_internals).items() if isinstance(each, PrivateNames)}
WITHOUT_RECORDING = """
import pkgutil, torch, dlnb
real = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: real(path.replace("_get_tracing_state", "_removed"))
labels, weights = torch.tensor([0, 2, 2]), torch.ones(3, requires_grad=True)
(dlnb.bincount(labels, weights) * torch.arange(3)).sum().backward()
print(dlnb.bincount(labels).tolist(), weights.grad.tolist(), dlnb.confusion_matrix(labels, labels).diag().tolist())
print(dlnb.bincount(labels, out=torch.tensor([1, 1, 1])).tolist(), dlnb.bincount(labels, labels).tolist())
try:
    dlnb.bincount(labels, labels, out=torch.tensor([1, 1, 1]))
except dlnb.Error as error:
    print(error)
"""


@pytest.mark.parametrize("name", GROUPS)
def test_each_name_exists(name):
    assert GROUPS[name].problem == ""


@pytest.mark.slow
def test_without_knowing_what_is_recorded_calls_are_right_and_an_unchecked_sum_is_refused():
    counts, sums, refusal = in_new_python(WITHOUT_RECORDING).splitlines()
    assert (counts, sums) == ("[1, 0, 2] [0.0, 2.0, 2.0] [1, 0, 2]", "[2, 1, 3] [0, 0, 4]")
    assert refusal.startswith("dlnb can't tell whether a call is being recorded")


def test_without_the_device_assertion_a_graph_captures_only_calls_that_cannot_raise(monkeypatch):
    gone = PrivateNames("torch", torch_internals.DEVICE_ASSERT.purpose, assert_async="torch._removed")
    monkeypatch.setattr(torch_internals, "DEVICE_ASSERT", gone)
    monkeypatch.setattr(self_test, "capturing", lambda _: True)
    monkeypatch.setattr(self_test, "_checked", set())
    labels = torch.tensor([0, 2, 2])
    assert count.bincount(labels, None, Bins(size=3, drop=True), None).tolist() == [1, 0, 2]
    with pytest.raises(NotInstalled, match="can't check values inside a CUDA graph"):
        count.bincount(labels, None, Bins(size=3), None)
