import pytest
import torch

from tests.support import fake_devices
from tests.support.offloading import TIGHT

# On a fake device every operation goes through Python.
FAKES = [pytest.param(name, marks=pytest.mark.slow) for name in ("fake", "fake with little RAM", "two fakes")]


@pytest.fixture(params=["cpu", *FAKES, "cuda", "cuda with little RAM"])
def place(request, monkeypatch):
    """Options for `fit`, with which the model is offloaded from each kind of device."""
    if request.param == "cpu":
        return TIGHT
    options = {"host_memory": "1MB"} if "little RAM" in request.param else {}
    if "cuda" in request.param:
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        # A GPU's workspaces alone are larger than these models.
        monkeypatch.setattr("dlnb.pipeline.memory.budget._WORKSPACES", 0)
        monkeypatch.setattr("dlnb.pipeline.memory.budget.Budget.limit_gpus", lambda *_: None)
        return TIGHT | options | {"devices": "cuda:0"}
    fake_devices.install(monkeypatch)
    return TIGHT | options | {"devices": ["cpu:0", "cpu:1"] if request.param == "two fakes" else ["cpu:0"]}
