"""What a cell changes in a module reaches the processes that import it afresh. The oracle is the same call here."""

import functools
import importlib
import sys
import threading
import tracemalloc

import cloudpickle
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dlnb
from dlnb.workers.calls import payload
from dlnb.workers.calls.module_state import fresh_import
from dlnb.workers.calls.module_state.changes import Tracker
from dlnb.workers.calls.module_state.fingerprints import fingerprint
from dlnb.workers.protocol import pickling
from tests.support import kernel as kernels
from tests.support.modules import written

SETTINGS = "OFFSET = 0\n"
SHOP = """
import dataclasses, functools, os, threading
from concurrent.futures import ThreadPoolExecutor
import torch
import torch.nn.functional as F
import {name}_settings as settings
from {name}_settings import OFFSET

@dataclasses.dataclass
class Config:
    rate: float = 1.0

SCALE = 1
TABLE = {{"a": [1, 2]}}
CONFIG = Config()
WEIGHTS = torch.ones(3)
RANK = os.environ.get("RANK")
LOCK, POOL = threading.Lock(), ThreadPoolExecutor(1)
UNUSED = _connection = None
REGISTRY = {{}}
log = open("shop.log", "w")

def scaler(factor):
    return lambda value: factor * value

halve = REGISTRY["halve"] = scaler(0.5)

def helper(value, power=1, *, shift=0):
    return value**power + shift

class Layer:
    gain = 1

    @staticmethod
    def bend(value):
        return value

    @torch.no_grad()
    def __call__(self):
        return self.bend(self.gain)

@functools.cache
def cached():
    return SCALE

def connect():
    global _connection
    _connection = _connection or threading.Lock()

def by_text(name):
    return getattr(settings, name)

def everything():
    connect()
    with LOCK:
        parts = SCALE, str(TABLE), CONFIG.rate, WEIGHTS.tolist(), helper(2), halve(2), Layer()()
        parts += OFFSET, settings.OFFSET
        return *parts, sorted(REGISTRY), POOL.submit(int).result(), F.softsign(torch.ones(())).item()

def rank():
    return RANK
"""


@pytest.fixture(scope="module")
def cluster():
    with dlnb.workers.local(1, name="module-state") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with written(folder, store_settings=SETTINGS, store=SHOP.format(name="store")) as (_, shop):
        shop.log.write("the kernel's line")
        shop.log.close()
        yield shop
        shop.POOL.shutdown()
    assert (folder / "shop.log").read_text() == "the kernel's line"


def negated(original):
    return functools.wraps(original)(lambda *args: -original(*args))


CHANGES = {
    "a number": lambda shop, patch: patch.setattr(shop, "SCALE", 2),
    "an entry": lambda shop, patch: patch.setitem(shop.TABLE, "b", 3),
    "an object": lambda shop, patch: patch.setattr(shop.CONFIG, "rate", 0.5),
    "a tensor": lambda shop, patch: patch.setattr(shop, "WEIGHTS", torch.arange(3.0)),
    "a function": lambda shop, patch: patch.setattr(shop, "helper", lambda value: 7),
    "a wrapper": lambda shop, patch: patch.setattr(shop, "helper", negated(shop.helper)),
    "a closure": lambda shop, patch: patch.setattr(shop, "halve", shop.scaler(4)),
    "a default": lambda shop, patch: patch.setattr(shop.helper, "__defaults__", (3,)),
    "a keyword's default": lambda shop, patch: patch.setitem(shop.helper.__kwdefaults__, "shift", 3),
    "a class attribute": lambda shop, patch: patch.setattr(shop.Layer, "gain", 5),
    "a method": lambda shop, patch: patch.setattr(shop.Layer, "bend", staticmethod(negated(shop.Layer.bend))),
    "a registry": lambda shop, patch: patch.setitem(shop.REGISTRY, "new", lambda: 0),
    "another module": lambda shop, patch: patch.setattr(shop.settings, "OFFSET", 4),
    "an imported name": lambda shop, patch: [patch.setattr(each, "OFFSET", 4) for each in (shop, shop.settings)],
    "torch's function": lambda shop, patch: patch.setattr(F, "softsign", negated(F.softsign)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_sees_a_change_and_then_its_undoing(cluster, shop, change):
    before = shop.everything()
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[change](shop, patch)
        assert cluster.run(shop.everything) == [shop.everything()] != [before]
    assert cluster.run(shop.everything) == [before]


def test_a_job_sees_changes_and_keeps_what_rightly_differs_on_a_worker(cluster, shop, monkeypatch):
    monkeypatch.setattr(shop, "SCALE", 9)
    monkeypatch.setattr(shop.settings, "OFFSET", 8)
    monkeypatch.setattr(shop, "UNUSED", threading.Lock())
    job = cluster.submit(lambda: (shop.cached(), shop.by_text("OFFSET"), shop.rank()))
    assert (job.wait(), shop.rank()) == ([(9, 8, "0")], None)


def test_each_job_draws_its_own_numbers_unless_a_cell_has_set_them(cluster, tmp_path):
    text = """
import random, uuid, numpy
shaker, coin, run_id, chosen = numpy.random.default_rng(), random.Random(), uuid.uuid4().hex, random.random()
steady = 2 * 3
def draw():
    return shaker.random(), coin.random(), run_id, chosen, steady
"""
    with written(tmp_path, chance=text) as (chance,):
        chance.draw()
        chance.chosen = 0.5
        vars(chance).update(steady=7)
        (one,), (other,) = (cluster.submit(chance.draw).wait() for _ in range(2))
    assert len({*one[:3], *other[:3]}) == 6 and one[3:] == other[3:] == (0.5, 7)


@pytest.mark.parametrize(
    ("line", "sets_it"),
    [
        ("saved = {'@': luck.@.getstate()}", False),
        ("saved = {}; saved['@'] = 1", False),
        ("setattr(luck, '@', random.Random(1))", True),
        ("vars(luck)['@'] = random.Random(1)", True),
        ("luck.__dict__.update(@=random.Random(1))", True),
        ("for key in ['@']: setattr(luck, key, random.Random(1))", True),
        ("given = {'@': random.Random(1)}; vars(luck).update(given)", True),
    ],
)
def test_a_generator_is_sent_only_if_code_sets_it(tmp_path, line, sets_it):
    name = f"rng_{int(sets_it)}"  # Every loaded file is searched for the name, this one too.
    luck = f"import random\n{name} = random.Random()\ndef draw(): return {name}.random()"
    with written(tmp_path, luck=luck, setup_luck="import luck, random\n" + line.replace("@", name)) as (luck, _):
        changes = Tracker(training=False).changes(pickling.dump(luck.draw, tmp_path / "pickle"), cloudpickle.dumps)
    assert [each.path for each in changes] == [(name,)] * sets_it


@pytest.mark.parametrize(
    "clearing", ["shutil.rmtree('runs', True)", "os.system('rm -r runs')", "os.rename('runs', 'a')"]
)
def test_looking_for_changes_deletes_nothing_that_an_import_would(tmp_path, clearing):
    (tmp_path / "runs").mkdir()
    with written(tmp_path, tidy=f"import os, shutil\nN = 1 + 1\n{clearing}\ndef n(): return N") as (tidy,):
        (tmp_path / "runs").mkdir()
        (tmp_path / "runs/model").write_text("weights")
        tidy.N = 3
        changes = Tracker(training=False).changes(pickling.dump(tidy.n, tmp_path / "pickle"), cloudpickle.dumps)
    assert (tmp_path / "runs/model").read_text() == "weights" and [each.value for each in changes] == [3]


def test_a_modules_data_set_is_compared_without_a_copy(tmp_path):
    np.save(tmp_path / "tokens.npy", held := np.arange(1 << 20))
    mapped, again = (np.load(tmp_path / "tokens.npy", mmap_mode="r") for _ in range(2))
    tracemalloc.start()
    try:
        marks = list(map(fingerprint, (mapped, mapped[:5], mapped[5:10], held, held.reshape(2, -1))))
        assert tracemalloc.get_traced_memory()[1] < held.nbytes / 4
    finally:
        tracemalloc.stop()
    held[-1] = 0
    assert len({*marks, fingerprint(held)}) == 6 and fingerprint(again) == marks[0]


@pytest.mark.parametrize("has_cycle", [False, True])
def test_one_change_in_a_long_table_is_found(has_cycle):
    one, other = ([{"x": [n], "y": {"a", "b"}, "z": np.ones(1)} for n in range(1500)] for _ in range(2))
    for table in (one, other) if has_cycle else ():
        table[0]["self"] = table[0]
    assert fingerprint(one) == fingerprint(other)
    for key, value in {"x": [-1], "y": {"a"}, "z": np.zeros(1)}.items():
        assert fingerprint(one) != fingerprint([*other[:-1], other[-1] | {key: value}])


def test_a_change_that_cannot_be_sent_is_refused_by_name(cluster, shop, monkeypatch):
    monkeypatch.setitem(shop.TABLE, "lock", threading.Lock())
    with pytest.raises(dlnb.Error, match=r"store\.TABLE has been changed in this kernel.*lock"):
        cluster.run(shop.everything)


def test_what_a_worker_sets_or_has_made_lasts_and_follows_the_kernel(cluster, tmp_path):
    with written(tmp_path, dial="LEVEL = 1\ndef level():\n    return LEVEL\n") as (dial,):
        cluster.run(lambda: setattr(sys, "kept", dial.level))
        dial.LEVEL = 2
        assert cluster.run(lambda: sys.kept()) == [2]
        cluster.run(lambda: setattr(dial, "LEVEL", 3))
        assert cluster.run(dial.level) == [3]
        dial.LEVEL = 4
        assert cluster.run(dial.level) == [4]


@pytest.mark.parametrize("sent_before", [False, True])
def test_an_edit_of_the_file_is_no_change_by_a_cell(cluster, tmp_path, monkeypatch, sent_before):
    monkeypatch.setattr(sys, "dont_write_bytecode", sent_before)
    name, text = f"rates{sent_before:d}", "A = 1\nB = 1\nC = abs({})\ndef rates():\n    return A, B, C\n"
    with written(tmp_path, **{name: text.format(1)}) as (rates,):
        rates.A = 2
        assert not sent_before or cluster.run(rates.rates) == [(2, 1, 1)]
        (tmp_path / f"{name}.py").write_text(text.format(33).replace("B = 1", "B = 22"))
        assert cluster.run(rates.rates) == [(2, 22, 33)]
        importlib.reload(rates)
        assert cluster.run(rates.rates) == [(1, 22, 33)]


def test_a_constant_of_an_installed_package(tmp_path):
    with written(tmp_path / "site-packages", bought="LIMIT = 1\ndef limit():\n    return LIMIT\n") as (bought,):
        bought.LIMIT = 2
        with dlnb.workers.local(1, name="bought") as cluster:
            cluster.run(lambda folder=str(tmp_path / "site-packages"): sys.path.append(folder))
            assert cluster.run(bought.limit) == [2]


def test_a_plain_module_is_not_imported_again_and_what_is_not_read_stays_here(tmp_path, monkeypatch):
    monkeypatch.setattr(fresh_import, "fingerprints", None)
    text = "import os\nfrom math import pi\nA = KEY = 1\nclass B:\n    c = [2]\n    def d(self, e=3): A, pi, os"
    with written(tmp_path, plainly=text) as (plainly,):
        plainly.A, plainly.KEY = "is read", "is private"
        (folder := tmp_path / "parcel").mkdir()
        payload.pack(plainly.B().d, (), folder)
    sent = (folder / "work.pkl").read_bytes()
    assert b"is read" in sent and b"is private" not in sent


@pytest.mark.slow
def test_what_only_looks_changed_is_not_sent(tmp_path):
    text = """
import dataclasses, enum, logging, pathlib, re, sys, typing, torch
LOG, OUT, HERE = logging.getLogger(__name__), sys.stdout, pathlib.Path.cwd()
WORDS, DEVICE = {*"abc"}, torch.device("cpu")
LAYERS = {"relu": torch.nn.ReLU, "same": lambda x: x, "loss": torch.nn.MSELoss(), "word": re.compile("a+")}
class Bits(enum.IntFlag):
    A, B = 1, 2
class Pair(typing.NamedTuple):
    a: int = 1
@dataclasses.dataclass(slots=True)
class Config:
    a: int = 1
def use(config=Config()):
    return LOG, OUT, HERE, WORDS, DEVICE, LAYERS, Bits.A | Bits.B, Pair
"""
    with written(tmp_path, usual=text) as (usual,):
        usual.use()
        pickler = pickling.dump(usual.use, tmp_path / "pickle")
        assert Tracker(training=True).changes(pickler, cloudpickle.dumps) == []


def test_a_patch_of_a_librarys_helper_is_found(tmp_path, monkeypatch):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    pickler = pickling.dump(modeling_llama.LlamaAttention, tmp_path / "pickle")
    assert [each.path for each in Tracker(training=True).changes(pickler, cloudpickle.dumps)] == [("rotate_half",)]


@pytest.mark.slow
def test_remote_cells(tmp_path):
    (tmp_path / "knobs.py").write_text("A = B = C = 1\nclass Net:\n    def a(self):\n        return A\n")
    with kernels.start(tmp_path) as kernel:
        kernel.run("%load_ext dlnb\nimport dlnb, knobs\ncluster = dlnb.workers.local(1, name='knobs')\nknobs.A = 2")
        try:
            assert "a is 2" in kernel.run("%%remote cluster\nimport knobs\nnet = knobs.Net()\nf'a is {net.a()}'").text
            kernel.run("knobs.A, knobs.B, knobs.C = 3, 4, [5]")
            assert "(3, 4)" in kernel.run("%%remote cluster\nnet.a(), knobs.B").text
            assert "[5]" in kernel.run("%%remote cluster\nfrom knobs import *\nC").text
        finally:
            kernel.run("cluster.terminate()")
