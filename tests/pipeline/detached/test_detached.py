"""`on` with `background`: a job that needs no kernel."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch.nn.functional as F

import dlnb
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.detached import download
from dlnb.pipeline.distributed.protocol import rescue_files
from tests.support.plain import assert_same, mlp, plain_loop, sgd
from tests.support.ranks import DATA, LINE, assert_unbroken
from tests.support.waiting import until

ROOT = Path(__file__).parents[3]
_LEAVING = """
import os, sys, time, dlnb
from tests.support.ranks import DATA, LINE
from tests.support.plain import mlp, sgd

def prepare(batch, go=sys.argv[2], loaded=[]):
    assert "DLNB_JOB" in os.environ
    loaded.append(print("loaded on a worker"))
    while len(loaded) > 2 and not os.path.exists(go):
        time.sleep(0.05)
    return batch

model = mlp()
options = {"on": "away", "background": True, "save": sys.argv[1], "prepare": prepare, "stages": 2, "epochs": 2}
dlnb.fit(model, DATA, optimizer=sgd(model), val=DATA, **options, **LINE)
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_it_outlives_its_kernel_and_another_gets_the_curves_and_the_weights(tmp_path, capsys):
    save, model = tmp_path / "saved", mlp(seed=7)
    with dlnb.workers.local(2, name="away") as cluster:
        assert subprocess.run([sys.executable, "-c", _LEAVING, save, tmp_path / "go"], cwd=ROOT).returncode == -9
        with pytest.raises(dlnb.Error, match=r"Job 1 on away is saving.*last_run\('away'\).stop"):
            dlnb.fit(model, DATA, save=save, **LINE)
        queued = dlnb.fit(mlp(), DATA, on=cluster, background=True, save=tmp_path / "queued", **LINE)
        run = dlnb.last_run(dlnb.workers.attach("away"))
        with pytest.raises(dlnb.Error, match="Job 2 on away is queued.*dlnb cancel away 2"):
            download.fetch_pending(CheckpointFolder(tmp_path / "queued"))
        assert run is not queued and queued.stop().losses == []
        until(lambda: run.losses)
        assert run.status == "running"
        (tmp_path / "go").touch()
        assert (run.wait().status, run.plan.stages) == ("finished", 2)
        assert_unbroken(run, dlnb.load(save, model), 6)
        assert [record["step"] for record in run.history if "val_loss" in record] == [3, 6]
        assert "loaded on a worker" in capsys.readouterr().out

        # A refusal comes in the call, as itself.
        with pytest.raises(ValueError, match="`stages` is 9"):
            dlnb.fit(model, DATA, on=cluster, background=True, save=tmp_path / "other", stages=9, **LINE)
        for options, words in [({}, "needs `save`"), ({"save": save}, "already holds a checkpoint")]:
            with pytest.raises(dlnb.Error, match=words):
                dlnb.fit(model, DATA, on=cluster, background=True, **options, **LINE)
        with pytest.raises(TypeError, match="`data` can't be sent"):
            dlnb.fit(model, (each for each in DATA), on=cluster, background=True, save=tmp_path / "other", **LINE)
    assert_unbroken(run, dlnb.load(save, mlp(seed=3)), 6)


@pytest.mark.slow
def test_each_save_is_fetched_as_it_appears_and_never_over_another_checkpoint(tmp_path, monkeypatch):
    def pause(run, logs):
        while logs["step"] in (5, 7) and not (tmp_path / f"go-{logs['step']}").exists():
            time.sleep(0.02)

    def step_in(folder):
        return (folder / "checkpoint.json").exists() and json.loads((folder / "checkpoint.json").read_bytes())["step"]

    monkeypatch.chdir(tmp_path)
    save, beside, model, other = tmp_path / "saved", tmp_path / "mirrored-job-1/saved", mlp(), mlp(seed=4)
    dlnb.fit(model, DATA, optimizer=sgd(model), steps=2, save=save, **LINE)
    dlnb.fit(other, DATA, steps=1, save="other", **LINE)
    (save / "notes.txt").write_text("mine")
    options = {"background": True, "save": save, "resume": True, "save_every": 2, "callbacks": [pause]} | LINE
    with dlnb.workers.local(name="mirrored") as cluster:
        run = dlnb.fit(model, DATA, optimizer=sgd(model), on=cluster, steps=9, stages=1, **options)
        until(lambda: step_in(save) == 4)
        reference = mlp()
        plain_loop(reference, (DATA * 2)[:4], F.cross_entropy, sgd(reference))
        assert_same(dlnb.load(save, mlp(seed=2)), reference)
        kept = {path.name for path in save.glob("[!.]*")}
        assert kept == {"checkpoint.json", "notes.txt", *CheckpointFolder(save).files(False)}, (
            "Earlier saves are removed."
        )

        shutil.copytree("other", save, dirs_exist_ok=True)
        with pytest.warns(match="holds something else|Something else has written to"):
            (tmp_path / "go-5").touch()
            until(lambda: step_in(beside) == 6)
            (tmp_path / "go-7").touch()
            assert_unbroken(run.wait(), model, 9)
    assert_same(dlnb.load(save, mlp(seed=2)), other, 0)
    assert_same(dlnb.load(beside, mlp(seed=2)), model, 0)
    assert (save / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_terminating_from_elsewhere_brings_the_running_jobs_checkpoint_to_the_kernel_that_follows_it(tmp_path):
    def dawdle(run, logs):
        time.sleep(0.2)

    model, options = mlp(), {"background": True, "save": tmp_path / "saved", "callbacks": [dawdle]} | LINE
    with dlnb.workers.local(name="cut") as cluster:
        run = dlnb.fit(model, DATA, optimizer=sgd(model), on=cluster, steps=9999, stages=1, **options)
        until(lambda: len(run.losses) > 2)
        said = subprocess.run([sys.executable, "-m", "dlnb", "terminate", "cut"], capture_output=True, text=True).stderr
        assert f"checkpoint is in {tmp_path / 'saved'}." in said and run.wait().status == "stopped"
    assert_unbroken(run, model, len(run.losses))
    assert_same(dlnb.load(tmp_path / "saved", mlp(seed=2)), model, 0)
    assert dlnb.last_run("cut").losses == run.losses


@pytest.mark.slow
def test_terminate_says_where_the_checkpoint_is_though_the_kernel_fetched_it_first(tmp_path, monkeypatch, capsys):
    options = {"background": True, "save": tmp_path / "saved", "callbacks": [lambda *_: time.sleep(0.2)]} | LINE
    with dlnb.workers.local() as cluster:
        run = dlnb.fit(mlp(), DATA, on=cluster, steps=9999, stages=1, **options)
        until(lambda: len(run.losses) > 2)
        job = type(cluster.jobs()[0])
        cancel = job.cancel
        monkeypatch.setattr(job, "cancel", lambda self: (cancel(self), run.wait(), capsys.readouterr()))
        cluster.terminate()
    assert f"checkpoint is in {tmp_path / 'saved'}." in capsys.readouterr().err


def test_on_ec2_it_saves_to_s3_stops_resumes_and_is_read_after_the_cluster_has_ended(cloud):
    def dawdle(run, logs):
        time.sleep(0.2 * ("DLNB_JOB" in os.environ))

    cloud.client("s3").create_bucket(Bucket="runs")
    model, options = mlp(), {"background": True, "save": "s3://runs/mlp", "resume": True} | LINE
    with dlnb.workers.ec2("m5.large") as cluster:
        run = dlnb.fit(model, DATA, optimizer=sgd(model), on=cluster, steps=9999, callbacks=[dawdle], **options)
        until(lambda: len(run.losses) > 3)
        steps = len(run.stop().losses)
        assert run.status == "stopped"
        assert_unbroken(run, model, steps)
        model = mlp(seed=5)
        run = dlnb.fit(model, DATA, optimizer=sgd(model), on=cluster, steps=steps + 4, **options).wait()
        assert_unbroken(run, model, steps + 4)
    assert_same(dlnb.load("s3://runs/mlp", mlp(seed=6)), model, 0)
    assert dlnb.last_run("s3://runs/mlp").history == run.history


@pytest.mark.parametrize("save", ["saved", "s3://runs/nan"])
def test_the_checkpoint_that_is_kept_after_a_nan_batch_arrives_too(cloud, save):
    cloud.client("s3").create_bucket(Bucket="runs")
    data, options = [*DATA, (DATA[0][0] * float("nan"), DATA[0][1])], {"background": True, "save_every": 2} | LINE
    with dlnb.workers.local(name="nan") as cluster:
        model = mlp()
        with pytest.raises(FloatingPointError), pytest.warns(match="A background run failed"):
            dlnb.fit(model, data, optimizer=sgd(model), on=cluster, save=save, stages=1, **options).wait()
        for steps, place in [(2, f"{save}/step-2"), (3, save)]:
            plain_loop(reference := mlp(), DATA[:steps], F.cross_entropy, sgd(reference))
            assert_same(dlnb.load(place, mlp(seed=2)), reference)
        if save.startswith("s3://"):
            cloud.client("s3").delete_object(Bucket="runs", Key="nan/checkpoint.json")
            with pytest.raises(ValueError, match="has a checkpoint's tensors.*but not its checkpoint.json"):
                dlnb.fit(mlp(), DATA, on=cluster, save=save, **options)


def test_a_journal_of_version_2_names_the_best_step(cloud):
    cloud.client("s3").create_bucket(Bucket="runs")
    cloud.client("s3").upload_file(ROOT / "tests/samples/journal-v2.jsonl", "runs", "sample/run.jsonl")
    run, model = dlnb.last_run("s3://runs/sample"), mlp()
    assert_same(run.losses, plain_loop(model, DATA * 2, F.cross_entropy, sgd(model)))
    assert "finished: 6 steps, best step 3" in repr(run)


def test_the_files_of_version_1_are_read(cloud, tmp_path):
    sample = Path(shutil.copytree(ROOT / "tests/samples/cluster-run-v1", tmp_path / "sample"))
    cloud.client("s3").create_bucket(Bucket="runs")
    cloud.client("s3").upload_file(sample / "run.jsonl", "runs", "sample/run.jsonl")
    run, model = dlnb.last_run("s3://runs/sample"), mlp()
    assert_same(run.losses, plain_loop(model, DATA, F.cross_entropy, sgd(model)))
    assert (run.status, run.plan.stages) == ("finished", 2) and "val_loss" in run.history[-1]

    unended = b"".join((sample / "run.jsonl").read_bytes().splitlines(keepends=True)[:-1])
    cloud.client("s3").put_object(Bucket="runs", Key="going/run.jsonl", Body=unended)
    with pytest.warns(match="as of its last save"):
        going = dlnb.last_run("s3://runs/going")
    assert going.losses == run.losses
    for method in (going.stop, going.wait):
        with pytest.raises(dlnb.Error, match=r"may still be going on. dlnb.last_run\(cluster\)"):
            method()

    with pytest.warns(match="left has ended, and the last checkpoint of its job 1 was never fetched"):
        dlnb.load(sample / "saved", model)
    folder, workers = (
        CheckpointFolder(sample / "saved"),
        Mock(_get_quietly=lambda _, to: shutil.copytree(sample / "rescue", to)),
    )
    saved = folder.read()
    assert rescue_files.load_later_step(workers, folder.path, saved) and saved["step"] == 6
    folder.write(saved)
    another_save = folder.read() | {"step": 1}
    assert not rescue_files.load_later_step(workers, folder.path, another_save), "They follow another save."
    assert_unbroken(
        dlnb.fit(model, iter(DATA * 3), optimizer=sgd(model), save=folder.path, resume=True, **LINE), model, 9
    )
