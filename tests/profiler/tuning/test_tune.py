"""`tune` from end to end. The planted faults are sleeps, which dwarf the rest on any machine."""

import copy
import random
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dlnb
from dlnb.profiler.tuning import changes, copies
from tests.support import kernel as kernels
from tests.support import loops, slow_loops
from tests.support.plain import assert_same

pytestmark = pytest.mark.slow
LIKELY = changes.likely
# A patch of `likely`, since compiling takes a minute. It also keeps a slow machine from running out of time.
ONLY = """
from dlnb.profiler.tuning import changes
likely = vars(changes).setdefault("all_likely", changes.likely)
changes.likely = lambda *args: [each for each in likely(*args)
    if "+" not in each.name and any(word in each.name for word in {!r})]
"""


@pytest.fixture
def only(monkeypatch):
    def choose(*words):
        def kept(*args):
            return [each for each in LIKELY(*args) if "+" not in each.name and any(x in each.name for x in words)]

        monkeypatch.setattr(changes, "likely", kept)

    return choose


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("tune")) as kernel:
        assert kernel.run(slow_loops.SETUP).status == "ok"
        yield kernel


def tuned(kernel, setup, cell, *words):
    for code in (ONLY.format(words) + setup, f"%%dperf --out rec --tune 3min\n{cell}"):
        done = kernel.run(code)
        assert done.status == "ok", done.text
    return eval(kernel.run("print([vars(each) for each in rec.trials])").text), done.displays[-1]["text/plain"]


def run_for(model, data, optimizer=None, tune=180):
    with dlnb.profile(progress=False, tune=tune) as rec:
        loops.train(model, data, optimizer)
    return rec


def test_the_cells_objects_and_generators_stay_as_it_left_them(only):
    only("fused", "channels", "autocast", "num_workers=2")
    seen, threads = [], torch.get_num_threads()

    def work(tune):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout()
        model, seen[:] = nn.Sequential(*layers), []
        model.register_forward_hook(lambda *_: seen.append(random.random()))
        optimizer = torch.optim.Adam(model.parameters())
        data = loops.loader(96, lambda: seen.append(np.random.rand()) or time.sleep(0.002), shuffle=True)
        rec = run_for(model, data, optimizer, tune)
        return rec, model, optimizer, [*seen, random.random(), np.random.rand(), torch.rand(1).item()]

    (_, *plain), (rec, *actual) = work(False), work(180)
    assert len([each for each in rec.trials if each.speedup and "best" not in each.change]) == 4, rec.trials
    for pair in zip(actual, plain, strict=True):
        assert_same(*pair, tolerance=0)
    assert_same(*([each.grad for each in model.parameters()] for model in (actual[0], plain[0])), tolerance=0)
    assert actual[0][1].weight.is_contiguous() and torch.get_num_threads() == threads
    same = {each.change.split()[0]: each.same_result for each in rec.trials}
    assert (same["fused"], same["autocast"]) == (True, False)
    assert not [each for each in psutil.Process().children() if "tuning" in " ".join(each.cmdline())]


def test_the_lines_for_a_slow_loader_use_its_name_and_keep_its_batches(kernel):
    setup = "net = model = mlp(8, 1); opt = torch.optim.SGD(model.parameters(), 0.1)\n"
    setup += "loaders = {'train': DataLoader(Rows(250, 8, 0.004), 8, drop_last=True, collate_fn=lambda rows: "
    setup += "torch.utils.data.default_collate(rows[::-1]))}\nbefore = list(loaders['train'])"
    cell = slow_loops.LOOP.format(epochs=1).replace("in loader", "in loaders['train']")
    trials, text = tuned(kernel, setup, cell, "num_workers=2")
    best = trials[-1]
    assert best["change"] == "best combination: num_workers=2" and best["same_result"] and best["interval"][0] > 1.02
    assert text.rstrip().count(best["code"]) == 1 and "Best combination" in text
    done = kernel.run(f"{best['code']}\ntorch.testing.assert_close(list(loaders['train']), before)")
    assert done.status == "ok" and kernel.run("loaders['train'].num_workers").text == "2"


def test_the_lines_for_the_model_and_the_optimizer_train_as_before(kernel):
    setup = """
def fresh():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(36, 4))
    return model, torch.optim.Adam(model.parameters()), tensors(8, 4, 3, 5, 5)
model, opt, loader = fresh()
"""
    cell = slow_loops.LOOP.format(epochs=1)
    trials = {each["change"]: each for each in tuned(kernel, setup, cell, "fused", "channels", "autocast")[0]}
    kernel.run(f"{cell}\nexpected = model.state_dict()")
    for names, tolerance in [(["fused optimizer"], 1e-5), (["channels last"], 1e-5), (["autocast to bfloat16"], 0.02)]:
        before, edited = slow_loops.pasted("\n".join(trials[name]["code"] for name in names), cell)
        compare = f"torch.testing.assert_close(model.state_dict(), expected, atol={tolerance}, rtol=0)"
        done = kernel.run(f"model, opt, loader = fresh()\n{cell}\n{before}\n{edited}\n{compare}")
        assert done.status == "ok" and (before or "autocast" in edited), done.text


TRAINER = """
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
class Texts(Rows):
    def __getitem__(self, index):
        return {"input_ids": torch.arange(6), "labels": super().__getitem__(index)[1] % 2}
config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
args = TrainingArguments("out", num_train_epochs=1, gradient_accumulation_steps=2, report_to=[], save_strategy="no",
    disable_tqdm=True, use_cpu=True)
trainer = Trainer(BertForSequenceClassification(config), args, train_dataset=Texts(256, 1, 0.008))
"""
LIGHTNING = """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(8, 1)
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
lit, data = Lit(), DataLoader(Rows(256, 8, 0.004), 8)
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu")
"""


@pytest.mark.parametrize(
    ("setup", "cell", "code", "precision"),
    [
        (TRAINER, "trainer.train();", "args.dataloader_num_workers = 2", "bf16=True"),
        (LIGHTNING, "trainer.fit(lit, data)", "data = torch.utils.data.DataLoader(data.dataset", "bf16-mixed"),
    ],
    ids=["Trainer", "Lightning"],
)
def test_trainers(kernel, setup, cell, code, precision):
    trials = {each["change"]: each for each in tuned(kernel, setup, cell, "num_workers=2", "autocast")[0]}
    assert trials["num_workers=2"]["helps"] and trials["num_workers=2"]["code"].startswith(code), trials
    assert precision in trials["autocast to bfloat16"]["code"]


def test_an_interrupt_keeps_the_finished_trials_and_ends_the_child(kernel):
    kernel.run(ONLY.format(["fused", "compile"]) + "model = mlp(8, 1); opt = torch.optim.Adam(model.parameters())")
    sent = []

    def interrupt(cell):
        if "Trying torch.compile" in str(cell.frames[-1:]) and not sent:
            sent.append(kernel.manager.interrupt_kernel())

    cell = "loader = tensors(9, 4, 8)\n" + slow_loops.LOOP.format(epochs=1)
    done = kernel.run(f"%%dperf --out rec --tune=10min\n{cell}", interrupt)
    assert "KeyboardInterrupt" in done.text and "Skipped: it was interrupted." in done.displays[-1]["text/plain"]
    assert kernel.run("[each.speedup is None for each in rec.trials[:2]]").text == "[False, True]"
    assert kernel.run("%dperf last --out last\nlast.trials == rec.trials").text == "True"
    assert psutil.Process(kernel.manager.provisioner.pid).children() == []


def test_what_cant_be_copied_or_has_no_room_is_skipped_and_said(only, monkeypatch):
    only("fused", "num_workers=2")
    data = loops.loader(96, lambda: time.sleep(0.002))
    data.dataset.lock = threading.Lock()
    trials = {each.change: each for each in run_for(loops.small(), data, None).trials}
    assert "the data set can't be copied (TypeError: cannot pickle" in trials["num_workers=2"].note
    assert trials["fused optimizer"].note == "Skipped: Optimizer has no fused form."
    monkeypatch.setattr(copies, "room_for_process", lambda: 10**6)
    rec = run_for(model := loops.small(), list(loops.loader()), torch.optim.Adam(model.parameters()))
    assert [(each.speedup, each.code) for each in rec.trials] == [(None, "")] and "no room for a copy" in str(rec)


def test_a_change_that_breaks_the_model_is_skipped_and_nothing_helps(only):
    only("channels", "fused")

    class Viewing(nn.Conv2d):
        def forward(self, x):
            time.sleep(0.05)
            return super().forward(x).view(len(x), -1)

    model = Viewing(3, 4, 2)
    batches = [(torch.randn(2, 3, 4, 4), torch.tensor([0, 1]))] * 6
    rec = run_for(model, copy.deepcopy(batches), torch.optim.SGD(model.parameters()))
    assert "it fails with RuntimeError: view size" in str(rec) and not any(each.helps for each in rec.trials)
    assert "Nothing that was tried helps" in str(rec) or "too noisy to tell" in str(rec)


def test_a_compiled_model_stays_compiled_in_the_trials(only):
    only("fused", "compile")
    model = nn.Linear(8, 4)
    rec = run_for(torch.compile(model, backend="eager"), list(loops.loader()), torch.optim.SGD(model.parameters()), 900)
    assert rec.trials[0].speedup and "torch.compile" not in [each.change for each in rec.trials], rec.trials


def test_workers_are_not_kept_if_the_data_set_changes_between_epochs(only, monkeypatch):
    only("num_workers=2")
    monkeypatch.setattr(copies, "room_for_process", lambda: 0)  # The names are enough.

    def names(changes_it):
        data = loops.loader(32, lambda: time.sleep(0.002))
        epochs = (setattr(data.dataset, "size", epoch * changes_it) or data for epoch in range(3))
        return [each.change for each in run_for(loops.small(), (x for epoch in epochs for x in epoch)).trials]

    assert (names(False), names(True)) == (["num_workers=2, persistent_workers=True"], ["num_workers=2"])


def test_cells_that_cant_be_tuned_say_why():
    with dlnb.profile(progress=False, tune=True) as rec:
        pass
    assert "No change was tried, since no training step was seen." in str(rec) and rec.trials == []
    with pytest.raises(ZeroDivisionError), dlnb.profile(progress=False, tune=True) as rec:
        loops.train(loops.small(), DataLoader(loops.Rows(), 8), after=lambda number: 1 / (number - 5))
    assert "since the cell failed" in str(rec)
    with pytest.raises(ValueError, match="`tune` must be from 5s to 1h"):
        dlnb.profile(tune=1)
