import json
import resource
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dlnb
from dlnb.pipeline.checkpoints import save_load
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.common import pages
from dlnb.pipeline.common.serialization import TENSOR_TYPES
from tests.samples import make
from tests.support.plain import Tripwire, assert_same, batches, fit, mlp

ROOT = Path(__file__).parents[3]


def saved_step(folder):
    return CheckpointFolder(folder).read()["step"]


def tensor_files(folder):
    return sorted(
        file.name.split("-")[0] for file in folder.iterdir() if file.suffix != ".json" and file.stat().st_size
    )


def test_the_weights_are_a_safetensors_file_with_the_models_own_keys(tmp_path):
    model = mlp(nn.BatchNorm1d(8))
    run = fit(model, batches(), epochs=3, stages=2, save=tmp_path)
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    assert (manifest["format"], manifest["version"], manifest["step"]) == ("dlnb checkpoint", 2, 9)
    assert tensor_files(tmp_path) == ["state", "weights"]
    assert len({file.stat().st_mode for file in tmp_path.glob("[csw]*")}) == 1
    assert_same(load_file(tmp_path / manifest["weights"]["file"]), dict(model.state_dict()), 0)
    by_name = {name: run.optimizer.state[weight] for name, weight in model.named_parameters()}
    assert_same(CheckpointFolder(tmp_path).read()["optimizer"]["state"], by_name, 0)


def test_frozen_weights_are_written_once_unless_they_change(tmp_path):
    def frozen(seed):
        model = mlp(seed=seed)
        model[2].requires_grad_(False)
        return model

    model, names = frozen(1), []

    def look(run, logs):
        names.append([file.name for file in tmp_path.glob("frozen-*")])
        if logs["step"] == 6:
            model[2].weight.data[0, 0] = 5

    fit(model, batches(), steps=4, save=tmp_path, save_every=1, callbacks=[look])
    fit(model, batches(), steps=7, save=tmp_path, save_every=1, callbacks=[look], resume=True)
    assert names[1:6] == [names[1]] * 5 and names[6] != names[5] and len(names[6]) == 1
    assert list(load_file(next(tmp_path.glob("weights-*")))) == ["0.bias", "0.weight", "4.bias", "4.weight"]
    assert_same(dlnb.load(tmp_path, frozen(2)), model, 0)


def test_load_names_what_is_wrong(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        dlnb.load(tmp_path, mlp())
    fit(mlp(), batches(), save=tmp_path)
    with pytest.raises(ValueError, match=r"4.weight has the shape \(4, 8\) there"):
        dlnb.load(tmp_path, mlp(outputs=5))


@pytest.mark.parametrize(("every", "step"), [("epoch", 6), (4, 4), ("7", 7), ("0.001ms", 7), ("1h", None)])
def test_when_it_saves(tmp_path, every, step):
    seen = []
    look = Tripwire(
        7, lambda _: seen.append(saved_step(tmp_path) if CheckpointFolder(tmp_path).has_checkpoint() else None)
    )
    fit(mlp(look), batches(), steps=8, save=tmp_path, save_every=every)
    assert (seen, saved_step(tmp_path)) == ([step], 8)


def test_a_checkpoint_is_not_overwritten_without_resume(tmp_path):
    fit(mlp(), batches(), save=tmp_path)
    with pytest.raises(FileExistsError, match="already holds a checkpoint.*resume=True"):
        fit(mlp(), batches(), epochs=2, save=tmp_path)
    assert saved_step(tmp_path) == 3


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    theirs = [tmp_path / name for name in ("weights.safetensors", "weights-best.safetensors", "notes.txt")]
    for file in theirs:
        file.write_text("mine")
    fit(mlp(), batches(), epochs=2, save=tmp_path)
    assert [file.read_text() for file in theirs] == ["mine"] * 3


def test_two_runs_cannot_share_a_folder(tmp_path):
    def intrude(_):
        with pytest.raises(dlnb.Error, match="Another run is saving"):
            fit(mlp(), batches(), save=tmp_path, resume=True)

    wire = Tripwire(1, intrude)
    fit(mlp(wire), batches(), save=tmp_path)
    assert wire.after is None


def test_a_change_of_directory_does_not_move_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(mlp(Tripwire(1, lambda _: monkeypatch.chdir(tmp_path / "run"))), batches(), save="run")
    assert saved_step(tmp_path / "run") == 3


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="Can't write to the folder"):
        fit(mlp(), batches(), save=tmp_path / "file" / "run")


class Remembers(nn.Identity):
    def get_extra_state(self):
        return {"callback": print}

    def set_extra_state(self, state):
        pass


class Hoards(torch.optim.SGD):
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["helper"] = object()


class Wordy(torch.optim.lr_scheduler.ConstantLR):
    def __init__(self, optimizer):
        self.log = sys.stdout
        super().__init__(optimizer)


@pytest.mark.parametrize(
    ("middle", "options", "words"),
    [
        (Remembers(), {}, "model.2._extra_state.callback"),
        (nn.Identity(), {"lr_scheduler": Wordy}, "lr_scheduler.log"),
        (nn.Identity(), {"optimizer": Hoards}, "optimizer.state.0.weight.helper"),
    ],
)
def test_state_that_cannot_be_stored_is_refused_before_the_first_step(tmp_path, middle, options, words):
    model = mlp(middle)
    with pytest.raises(TypeError, match=f"can't store {words}"):
        fit(model, batches(), save=tmp_path, **options)
    assert_same(list(model.parameters()), list(mlp().parameters()), 0)


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The weights fit under this limit, and the optimizer's state doesn't.
    model = mlp(Tripwire(4, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))))
    try:
        with pytest.raises(OSError, match="Step 6 could not be saved.*earlier checkpoint is intact"):
            fit(model, batches(), epochs=3, save=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (saved_step(tmp_path), tensor_files(tmp_path)) == (3, ["state", "weights"])
    resumed = mlp(nn.Identity())
    fit(resumed, batches(), epochs=2, save=tmp_path, resume=True)
    assert_same(resumed, model, 0)


KILLED = """
import os, signal, sys
from pathlib import Path
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from tests.support.plain import batches, fit, mlp

fit(mlp(), batches(), steps=3, stages=1, chunks=1, save=sys.argv[1] + "/old")
fit(mlp(), batches(), steps=6, stages=1, chunks=1, save=sys.argv[1] + "/new")
old, new = (CheckpointFolder(Path(sys.argv[1], name)).read() for name in ("old", "new"))
for lines in range(1, 500):
    folder = CheckpointFolder(Path(sys.argv[1], str(lines)))
    folder.path.mkdir()
    folder.write(old)
    if not os.fork():
        def trace(frame, event, _):
            global lines
            if frame.f_globals["__name__"] in ("dlnb.pipeline.checkpoints.save_load", "dlnb.core.files"):
                lines -= event == "line"
                if not lines:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace
        sys.settrace(trace)
        folder.write(new)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


@pytest.mark.slow
def test_a_kill_at_any_line_of_a_save_leaves_one_checkpoint_whole(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=ROOT, check=True, timeout=300)
    reference, steps, states = mlp(), [], set()
    fit(reference, batches(), steps=7, stages=1, chunks=1)  # A plan chosen by timing could change the last bit.
    for folder in sorted(tmp_path.glob("[0-9]*"), key=lambda folder: int(folder.name)):
        steps.append(saved_step(folder))
        left = sorted((path.parent.name[0] == ".", path.name[:4], path.stat().st_size) for path in folder.rglob("*"))
        if (state := (steps[-1], *left)) in states:  # Most lines write nothing.
            continue
        states.add(state)
        model = mlp(seed=5)
        fit(model, batches(), steps=7, stages=1, save=folder, resume=True)
        assert_same(model, reference, 0)
        assert tensor_files(folder) == ["state", "weights"]
    assert steps == sorted(steps) and steps.count(3) > 20 and steps.count(6) > 5


def flip_a_bit(folder):
    file = next(folder.glob("weights-*"))
    content = bytearray(file.read_bytes())
    content[-20] ^= 1
    file.write_bytes(content)


def edit(change):
    def damage(folder):
        manifest = json.loads((folder / "checkpoint.json").read_text())
        change(manifest)
        (folder / "checkpoint.json").write_text(json.dumps(manifest))

    return damage


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "checkpoint.json").write_text("{"), "damaged"),
        (lambda folder: next(folder.glob("state-*")).unlink(), "damaged or incomplete"),
        (lambda folder: next(folder.glob("weights-*")).write_bytes(b"\0" * 9), "damaged or incomplete"),
        (flip_a_bit, "has changed since it was saved"),
        (edit(lambda manifest: manifest.update(version=3)), "version 3.*Upgrade dlnb"),
        (edit(lambda manifest: manifest.pop("format")), "not a dlnb checkpoint"),
        (edit(lambda manifest: manifest["state"].update(file="../other")), "not one of its files"),
        (edit(lambda manifest: manifest["state"].update(content={"eval": "1"})), "damaged or incomplete"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, damage, words):
    fit(mlp(), batches(), save=tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=words):
        fit(mlp(), batches(), epochs=2, save=tmp_path, resume=True)


@pytest.mark.parametrize("sample", sorted(make.FOLDER.glob("checkpoint-v*")), ids=lambda path: path.name)
def test_the_sample_of_every_format_resumes_as_the_unbroken_run(tmp_path, sample):
    unbroken, expected = make.train(12)
    resumed, run = make.train(12, save=shutil.copytree(sample, tmp_path / "copy"), resume=True)
    assert_same(run.losses, expected.losses)
    assert_same(resumed, unbroken)
    assert_same(run.optimizer, expected.optimizer)
    assert_same(dlnb.load(sample, make.train(1)[0]), make.train(6)[0])
    assert_same(without_norms(run)[3], without_norms(expected)[3])


@pytest.mark.parametrize("sample", sorted(make.FOLDER.glob("long-checkpoint-v*")), ids=lambda path: path.name)
def test_the_sample_of_a_long_run_resumes_as_the_unbroken_run(tmp_path, sample):
    unbroken, expected = make.train_long(220)
    resumed, run = make.train_long(220, save=shutil.copytree(sample, tmp_path / "copy"), resume=True)
    assert_same(without_norms(run), without_norms(expected))
    assert_same(run.history[-1], expected.history[-1])
    assert_same(resumed, unbroken)


def without_norms(run):
    """The samples' steps have none."""
    return [{name: value for name, value in entry.items() if name != "grad_norm"} for entry in run.history]


def test_a_file_that_is_written_in_pieces_opens_with_safetensors(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "PIECE", 96)
    tensors = {str(kind): torch.rand(11, 7).mul(9).to(kind) for kind in TENSOR_TYPES}
    tensors |= {
        "turned": torch.rand(11, 7).T,
        "scalar": torch.rand(()),
        "empty": torch.rand(0, 3),
        "één": torch.rand(1),
    }
    checksum = save_load.tensor_files.write(tensors, file := tmp_path / "weights.safetensors", 0)
    assert checksum == zlib.crc32(file.read_bytes())
    assert_same(load_file(file), tensors, 0)


def test_a_first_save_that_reads_back_differently_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(save_load.files, "flush", lambda path: path.is_file() and path.write_bytes(b"lost"))
    with pytest.raises(OSError, match="reads back differently"):
        fit(mlp(), batches(), save=tmp_path)
