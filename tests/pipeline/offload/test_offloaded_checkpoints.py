"""A run that offloads saves, resumes and keeps its best weights, and a failing disk loses no checkpoint."""

import errno
import os
import random
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import dlnb
from dlnb.pipeline.common import pages
from tests.support.offloading import TIGHT, Deep, adamw
from tests.support.plain import Tripwire, assert_same, batches, fit, plain_loop

DATA = batches(*[20] * 6)


def unbroken(data=DATA):
    optimizer = adamw(model := Deep())
    return model, optimizer, plain_loop(model, data, F.cross_entropy, optimizer, clip=0.05)


def train(model, data=DATA, **options):
    return fit(model, data, optimizer=adamw(model), clip=0.05, **options)


@pytest.mark.parametrize("offloads", [(True, True), (True, False), (False, True)])
def test_a_resume_with_or_without_offloading(place, offloads, tmp_path):
    first, second = (place if each else {} for each in offloads)
    train(Deep(), steps=3, save=tmp_path, **first)
    run = train(model := Deep(), save=tmp_path, save_every=1, resume=True, **second)
    reference, optimizer, losses = unbroken()
    assert bool(run.plan.offload) == offloads[1]
    assert_same(run.losses, losses)
    assert_same(run.optimizer, optimizer)
    for each in (model, dlnb.load(tmp_path, Deep())):
        assert_same(each, reference)


def test_the_best_weights_are_kept_through_a_resume(place, tmp_path):
    scores = iter([5, 1, 3, 4, 2, 6])
    options = {"val": lambda _: {"score": next(scores)}, "val_every": 1, "best": "min:score", "save": tmp_path}
    train(Deep(), steps=4, **options, **place)
    train(model := Deep(), resume=True, **options, **place)
    with dlnb.on_disk():
        loaded = Deep()
    for each in (model, dlnb.load(tmp_path, loaded)):
        assert_same(each, unbroken(DATA[:2])[0])


def test_an_interrupt_leaves_whole_steps(place):
    def interrupt(_):
        raise KeyboardInterrupt

    model = Deep()
    model.layers[2].inner.append(Tripwire(3, interrupt))
    with pytest.raises(KeyboardInterrupt):
        train(model, chunks=1, **place)
    assert_same(model, unbroken(DATA[:3])[0])


def test_space_is_reserved_before_step_1_or_the_amount_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**26 + 10**6))
    with pytest.raises(ValueError, match=rf"The disk needs [\d.]+ MB more.*{tmp_path} has 1 MB free"):
        train(model := Deep(32), offload=tmp_path, **TIGHT | {"memory": "800kB"})
    assert_same(model, Deep(32), 0)
    monkeypatch.undo()

    def full(*_):
        monkeypatch.setattr(os, "posix_fallocate", None)

    model = Deep()
    model.first = nn.Sequential(Tripwire(0, full), model.first)
    assert len(train(model, val=DATA[:1], best="min:val_loss", **TIGHT).losses) == 6


@pytest.mark.parametrize("during", ["a gradient", "an update"])
def test_a_disk_that_fails_leaves_a_whole_checkpoint(during, monkeypatch, tmp_path):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    def data():
        yield from DATA[:3]
        if during == "a gradient":
            monkeypatch.setattr(os, "pwrite", fail)
        else:
            advise = pages._advise
            monkeypatch.setattr(pages, "_advise", lambda *each: errno.EFAULT if each[2] == 23 else advise(*each))
        yield from DATA[3:]

    with pytest.raises(OSError, match="can no longer be written") as caught:
        train(Deep(), data(), save=tmp_path, save_every=2, chunks=1, **TIGHT)
    monkeypatch.undo()
    assert ("Go on from the last checkpoint" in str(caught.value.__notes__)) == (during == "an update")
    assert_same(dlnb.load(tmp_path, Deep()), unbroken(DATA[: 3 if during == "a gradient" else 2])[0])


@pytest.mark.slow
def test_lora_reads_its_base_from_the_users_files_and_writes_none_of_it(tmp_path):
    import peft

    config = transformers.LlamaConfig(vocab_size=300, hidden_size=128, intermediate_size=128, num_hidden_layers=8)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    stored = (tmp_path / "base/model.safetensors").read_bytes()
    ids = torch.randint(300, (2, 8))

    def lora(**options):
        torch.manual_seed(0)
        with dlnb.on_disk(tmp_path / "files"):
            base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model = peft.get_peft_model(base, peft.LoraConfig(r=2))
        return model, fit(model, [{"input_ids": ids, "labels": ids}] * 4, loss=None, optimizer="sgd", lr=1, **options)

    lora(memory="1500kB", steps=2, save=tmp_path / "run")
    (model, run), (reference, _) = lora(memory="1500kB", save=tmp_path / "run", resume=True), lora()
    first = model.base_model.model.model.layers[0].mlp.up_proj.weight
    assert run.plan.offload and pages.is_in_a_file(first) and not pages.own_file(first)
    assert (tmp_path / "base/model.safetensors").read_bytes() == stored
    assert_same(model, reference, 1e-5)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (model, reference)))


KILLED = """
import sys
from tests.pipeline.offload.test_offloaded_checkpoints import DATA, TIGHT, Deep, train
train(Deep(), DATA * 40, save=sys.argv[1], offload=sys.argv[2], save_every=1, resume=True, **TIGHT,
      callbacks=[lambda *_: print(flush=True)])
"""


@pytest.mark.slow
def test_kills_at_random_moments_leave_no_file_and_resume_to_the_unbroken_weights(tmp_path):
    chance, folders = random.Random(0), [tmp_path / "run", tmp_path / "files"]
    for _ in range(3):
        with subprocess.Popen([sys.executable, "-c", KILLED, *folders], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline() and child.stdout.readline()
            time.sleep(chance.random() / 5)
            child.kill()
        assert not list(folders[1].iterdir())
    steps = len(train(model := Deep(), DATA * 40, steps=30, save=folders[0], resume=True, **TIGHT).losses)
    assert_same(model, unbroken((DATA * 40)[:steps])[0])
