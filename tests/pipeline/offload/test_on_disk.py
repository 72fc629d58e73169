"""`dlnb.on_disk`, and the files behind its tensors."""

import copy
import gc
import os
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import dlnb
from dlnb.pipeline.common import disk, pages
from tests.support.offloading import Deep, in_files
from tests.support.plain import assert_same


def large(model):
    return sum(each.nbytes for each in model.parameters() if each.nbytes >= pages.SMALL)


def open_files(folder):
    links = (os.path.realpath(f"/proc/self/fd/{each.name}") for each in os.scandir("/proc/self/fd"))
    return {link for link in links if link.startswith(str(folder))}


BUILDERS = {
    "converted": Deep,
    "copied layers": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), 3),
    "channels last": lambda: nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last),
    "recurrent": lambda: nn.LSTM(64, 64, 2),
    "initialized later": lambda: nn.ParameterList(
        [nn.Parameter(raw := torch.empty(99, 99)), raw.normal_()[0, :1].clone()]
    ),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_model_is_the_same_as_in_ram_and_its_files_last_as_long_as_it_does(build, tmp_path):
    torch.manual_seed(0)
    expected = build()
    torch.manual_seed(0)
    with dlnb.on_disk(tmp_path):
        model = build()
    assert_same(model, expected, 0)
    assert in_files(model.parameters()) == large(model) > 0 == in_files(build().parameters())
    assert not list(tmp_path.iterdir()) and not in_files(copy.deepcopy(model).parameters())
    kept = max(model.state_dict().values(), key=torch.numel)
    del model
    gc.collect()
    assert open_files(tmp_path) and torch.equal(kept, max(expected.parameters(), key=torch.numel))
    del kept
    assert not open_files(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_from_pretrained_and_saving_over_its_folder(dtype, tmp_path):
    config = transformers.LlamaConfig(vocab_size=300, hidden_size=128, intermediate_size=128, num_hidden_layers=2)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "model")

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=dtype)

    expected = copy.deepcopy(load())
    with dlnb.on_disk(tmp_path / "files"):
        model = load()
    assert in_files(model.parameters()) >= large(model)
    assert bool(open_files(tmp_path / "files")) == (dtype is torch.float32)
    for each in (model, expected):
        each.lm_head.weight.data.mul_(2)
    model.save_pretrained(tmp_path / "model")
    assert_same(model, expected, 0)
    assert_same(load(), expected, 0)


def test_a_forked_child_changes_nothing(tmp_path):
    with dlnb.on_disk(tmp_path):
        held = [nn.Linear(99, 99), nn.Linear(99, 99)]
    expected = copy.deepcopy(held[0])

    def in_a_worker(_):
        before = held[0].weight.sum().item()
        held[0].weight.data.zero_()
        del held[0]
        gc.collect()
        return before

    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_a_worker, multiprocessing_context="fork")
    assert list(loader) == [expected.weight.sum().item()]
    assert_same(held[0], expected, 0)


def test_releasing_a_users_file_keeps_what_was_written_to_its_tensor(tmp_path):
    save_file({"weight": (values := torch.rand(2**22))}, path := tmp_path / "model.safetensors")
    stored, weight = path.read_bytes(), load_file(path)["weight"]
    assert pages.is_in_a_file(weight) and torch.equal(weight, values)
    for each in (weight, values):
        each[5000:9000] = 7
    before = psutil.Process().memory_info().rss
    pages.release(weight)
    assert psutil.Process().memory_info().rss < before - weight.nbytes / 2
    with pages.Pager(0).running():
        assert not pages.is_in_a_file(weight) and torch.equal(weight, values) and path.read_bytes() == stored


def test_a_pager_that_has_not_started_counts_no_library_as_weights():
    assert pages.resident() > 30_000_000 > 10 * pages.Pager(0).in_memory()


def test_the_space_of_a_freed_tensor_is_given_back(tmp_path):
    space = disk.Disk(tmp_path, "")
    space.reserve(2**24)
    first, second = space.empty(2**23), space.empty(2**23).fill_(3)
    descriptor = pages.own_file(first).descriptor
    assert os.fstat(descriptor).st_blocks * 512 >= 2**24
    del first
    assert os.fstat(descriptor).st_blocks * 512 < 2**23 * 1.1 and bool((second == 3).all())


def test_a_full_disk_and_a_folder_in_ram_are_refused_and_torch_is_as_before(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="/dev/shm is in RAM"), dlnb.on_disk("/dev/shm"):
        pass
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**26 + 10**6))
    with pytest.raises(ValueError, match=r"needs 4.\d+ MB more.*has 1 MB free"), dlnb.on_disk(tmp_path):
        nn.Linear(1000, 1000)
    assert not in_files(nn.Linear(1000, 1000).double().parameters())
