"""What a snapshot counts, against sizes that the test knows, and what looking must not do."""

import collections
import functools
import gc
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import dlnb
from dlnb.profiler.capture import loop_memory
from dlnb.profiler.memory import snapshot
from dlnb.profiler.memory.objects import globals_of
from dlnb.profiler.memory.roots import Roots
from dlnb.profiler.source.frames import variables
from tests.support import fake_devices, loops


def sizes(effort=snapshot.THOROUGH, **names):
    found = snapshot.take(Roots([globals_of(names)], True), effort)
    return {
        (each.name, each.kind): each.sizes.total() for each in found.holders.values() if each.sizes.total() > 50_000
    }


class Slots:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held


def cached(value):
    function = functools.lru_cache(lambda key: None)
    function(Slots(value))
    return function


WRAPPERS = [
    lambda x: [x, x],
    lambda x: (1, x),
    lambda x: {7: x},
    lambda x: collections.deque([x]),
    lambda x: collections.defaultdict(list, {None: [x]}),
    lambda x: functools.partial(print, x),
    lambda x: lambda: x,
    Slots,
]
LEAVES = [
    lambda: torch.ones(250_000),
    lambda: torch.ones(250_000)[:2],
    lambda: np.ones(125_000)[::1000],
    lambda: torch.ones(250_000).numpy(),
    lambda: bytes(10**6),
]


@given(st.sampled_from(LEAVES), st.lists(st.sampled_from(WRAPPERS), max_size=3))
def test_a_megabyte_counts_once_however_it_is_wrapped(leaf, wrappers):
    value = functools.reduce(lambda inner, wrap: wrap(inner), wrappers, inner := leaf())
    assert sum(sizes(first=value, second=[inner]).values()) == pytest.approx(1e6, rel=0.01)


def test_a_cache_and_a_mapped_file(tmp_path):
    mapped = np.memmap(tmp_path / "rows", mode="w+", shape=10**6)
    assert sizes(load=cached(torch.ones(250_000)), rows=mapped[5:]) == {("load", "variable"): pytest.approx(1e6, 0.01)}


@pytest.mark.parametrize("count", [3, 100, 5000])
def test_a_long_list_is_estimated_from_a_sample(count):
    whole = torch.ones(count, 10_000)
    found = sizes(snapshot.QUICK, views=list(whole), copies=[row.clone() for row in whole], same=[whole + 1] * count)
    assert found == {(name, "variable"): pytest.approx(whole.nbytes, rel=0.05) for name in ("views", "copies", "same")}


def test_weights_gradients_and_state_go_by_the_models_name():
    model = nn.Sequential(nn.Linear(500, 500), nn.Linear(500, 500).requires_grad_(False))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(500)).sum().backward()
    optimizer.step()
    expected = {("net", "weights"): 2e6, ("net", "gradients"): 1e6, ("opt", "optimizer state"): 2e6}
    assert sizes(params=list(model.parameters()), opt=optimizer, net=model) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("steps", [5, 2000])
def test_a_graph_holds_what_autograd_saved(steps):
    model, saved, total = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)), {}, 0

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: 1 / 0):
        for _ in range(steps):
            total = total + model(torch.ones(400, 64)).sum()
    found = sizes(snapshot.QUICK, model=model, total=total)
    assert found["total", "variable"] == pytest.approx(sum(saved.values()), rel=0.1)


def test_looking_runs_none_of_the_users_code():
    calls = []

    def note(*_, **__):
        calls.append(sys._getframe(1).f_code.co_name)
        raise AttributeError

    names = ["__len__", "__iter__", "__getitem__", "__sizeof__", "__eq__", "__bool__", "__repr__", "items", "values"]
    members = dict.fromkeys([*names, "__getattribute__", "__hash__"], note)
    members |= dict.fromkeys(["__class__", "__dict__", "nbytes", "base", "device", "shape"], property(note))
    members |= dict.fromkeys(["grad", "grad_fn", "is_leaf", "requires_grad"], property(note))
    spies = [type("Spy", (base,), members) for base in (object, list, dict, set, np.ndarray, nn.Module)]
    objects = [
        spies[0](),
        spies[1]([1]),
        spies[2](a=1),
        spies[3](),
        np.ones(9).view(spies[4]),
        object.__new__(spies[5]),
    ]
    tensor = torch.ones(250_000).as_subclass(type("Spy", (torch.Tensor,), members | {"__torch_function__": note}))
    recomputed = checkpoint(
        lambda x: calls.append("ran") or x.sin(), torch.ones(3).requires_grad_(), use_reentrant=False
    )
    calls.clear()
    found = sizes(objects=objects, tensor=tensor, recomputed=recomputed, **{f"x{n}": x for n, x in enumerate(objects)})
    assert (calls, found) == ([], {("tensor", "variable"): 1e6})


def test_reading_a_functions_variables_neither_keeps_nor_changes_them():
    def function():
        held, number = torch.ones(1), 1
        inner = lambda: number  # noqa: E731
        alive = weakref.ref(held)
        names = set(variables(sys._getframe()))
        number = 2
        del held
        sys.setprofile(lambda *_: None)
        len(())
        sys.setprofile(None)
        return names, alive(), inner()

    assert function() == ({"held", "number", "inner", "alive"}, None, 2)


@pytest.mark.parametrize("fails", [False, True])
def test_a_profile_keeps_nothing_alive(monkeypatch, fails):
    monkeypatch.setattr(loop_memory, "_FIRST", 0)
    alive = weakref.WeakSet()

    def train():
        model, data = loops.small(), loops.loader()
        optimizer, outputs = loops.Optimizer(model), []
        alive.update([model, data, optimizer])
        while not any("memory" in each.values for each in list(rec._history.loops.values())):
            loops.train(model, data, optimizer)
            outputs.append(model(torch.ones(8, 8)))
            alive.add(outputs[-1].untyped_storage())
        if fails:
            raise MemoryError

    loops.Optimizer(loops.small()).step()  # The imports of a first optimizer keep its frames.
    gc.collect()
    gc.disable()
    try:
        try:
            with dlnb.profile(progress=False) as rec:
                train()
        except MemoryError:
            assert rec.findings[0].kind == "out-of-memory"
        assert list(alive) == []
    finally:
        gc.enable()


def test_a_device_that_is_full_lists_only_its_own_holders(monkeypatch):
    fake_devices.install(monkeypatch)
    monkeypatch.setattr(torch.utils, "swap_tensors", fake_devices.swap_tensors)
    in_ram, on_device = torch.ones(2_000_000), torch.ones(1_000_000, device="cpu:0")
    fake_devices.capacity["cpu:0"] = 1e6
    with pytest.raises(RuntimeError, match="wrapped"), dlnb.profile(progress=False) as rec:
        try:
            on_device + 1
        except torch.OutOfMemoryError as error:
            raise RuntimeError("wrapped") from error
    assert len(in_ram) and "cpu:0 ran out" in (evidence := rec.findings[0].evidence)
    assert "Held by: `on_device` in " in evidence and "in_ram" not in evidence


def test_one_huge_request_is_called_that_and_other_errors_get_no_finding():
    with pytest.raises(MemoryError), dlnb.profile(progress=False) as rec:
        np.ones((10**7, 10**7))
    assert "more than all that was held" in rec.findings[0].evidence and "broadcasting" in rec.findings[0].advice
    with pytest.raises(KeyError), dlnb.profile(progress=False) as rec:
        time.sleep(0.1)
        raise KeyError("out of memory")
    assert rec.findings == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_card():
    forgotten = torch.ones(2**28, device="cuda")
    with pytest.raises(torch.OutOfMemoryError), dlnb.profile(progress=False) as rec:
        forgotten.new_ones(2**40)
    assert "cuda:0 ran out" in rec.findings[0].evidence and "`forgotten` in " in rec.findings[0].evidence
