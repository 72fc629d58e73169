"""Runs a cell with `dlnb.pipelined` and without it, and compares the two."""

import pytest
import torch

import dlnb
from tests.support import fake_devices
from tests.support.plain import assert_same

PLACES = {
    "ample": {"devices": "cpu"},
    "recomputed": {"devices": "cpu", "recompute": "always"},
    "offloaded": {"devices": "cpu"},
    "two stages": {"devices": "cpu", "stages": 2},
    "two fakes": {"devices": ["cpu:0", "cpu:1"]},
    "offloaded from fakes": {"devices": ["cpu:0", "cpu:1"]},
    "cuda": {"devices": "cuda:0"},
    "recomputed on cuda": {"devices": "cuda:0", "recompute": "always"},
    "offloaded from cuda": {"devices": "cuda:0"},
}
ON_THE_CPU = ["ample", "recomputed", "offloaded", "two stages"]
ON_A_GPU = ["cuda", "recomputed on cuda", "offloaded from cuda"]


def options_for(place, tight, monkeypatch):
    """`tight` is a budget in which the model has to be offloaded."""
    if "fakes" in place:
        fake_devices.install(monkeypatch)
        monkeypatch.setattr(torch.utils, "swap_tensors", fake_devices.swap_tensors)
    if "cuda" in place:
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        # A GPU's workspaces alone are larger than these models.
        monkeypatch.setattr("dlnb.pipeline.memory.budget._WORKSPACES", 0)
        monkeypatch.setattr("dlnb.pipeline.memory.budget.Budget.limit_gpus", lambda *_: None)
    return PLACES[place] | ({"memory": tight} if "offloaded" in place else {})


def assert_runs_like_the_plain_cell(build, cell, tolerance=1e-9, **options):
    """`cell(model)` returns what else is to be compared, such as losses. Returns the run, and its view as text."""
    torch.manual_seed(0)
    expected = cell(plain := build())
    torch.manual_seed(0)
    with dlnb.pipelined(model := build(), progress=False, **options) as run:
        actual = cell(model)
    assert_same(model, plain, tolerance)
    assert_same(actual, expected, tolerance)
    assert {weight.device for weight in model.parameters()} == {weight.device for weight in plain.parameters()}
    assert run.status == "finished"
    return run, shown(run)


def shown(run):
    with run._view._live.current() as board:
        return board.text()
