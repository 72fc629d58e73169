"""Every private name of torch exists, and a release without one loses only the part that needs it."""

import pytest
import torch
from torch.utils.data import DataLoader

import dlnb
from dlnb.core.private_names import PrivateNames
from dlnb.profiler import torch_internals as internals
from tests.support import loops

GROUPS = {name: each for name, each in vars(internals).items() if isinstance(each, PrivateNames)}


@pytest.mark.parametrize("name", GROUPS)
def test_each_name_exists(name):
    assert GROUPS[name].problem == ""


def test_so_do_the_counters():
    assert getattr(iter(DataLoader([1])), internals.BATCHES_GIVEN) == 0
    assert getattr(iter(DataLoader([1], 2)), internals.INDEX_SAMPLER).batch_size == 2
    before = internals.compiled_graphs()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert internals.compiled_graphs() == before + 1


@pytest.mark.parametrize(
    ("name", "part", "steps", "has_ops"),
    [
        ("STEPS", "Steps", 0, False),
        ("MODULE_CALLS", "Calls of modules", 8, True),
        ("LOADERS", "DataLoaders", 8, True),
        ("OPERATORS", "Operators", 8, False),
    ],
)
def test_a_missing_name_loses_only_its_part(monkeypatch, name, part, steps, has_ops):
    gone = PrivateNames("torch", GROUPS[name].purpose, gone="torch._removed", **GROUPS[name].paths)
    monkeypatch.setattr(GROUPS[name], "__dict__", vars(gone))
    with dlnb.profile(progress=False, ops=True) as rec:
        loops.train(loops.small(), loops.loader())
    facts = rec._history.facts
    assert (rec.steps, "ops" in facts, list(facts["unhooked"])) == (steps, has_ops, [part]) and rec.peak_memory
    assert f"{part}: unavailable (NotInstalled: dlnb can't {gone.purpose} with torch" in str(rec)
