"""Nothing replaces or deletes the only copy of a result, and whoever fetches it says where it went."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import dlnb
from dlnb.workers.agent.execution import processes
from dlnb.workers.agent.jobs import job_files
from dlnb.workers.agent.storage.results import Results
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder
from dlnb.workers.state import job_archive
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture
def write():
    def write(files):  # It is defined here so that workers get it by value.
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    return write


@pytest.fixture
def cluster(here):
    launched = dlnb.workers.local(name="one")
    yield launched
    launched.terminate(fetch=False)


def read(folder):
    found = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text() for path in found}


def holds(cluster):
    return cluster._workers[0].ask("status")["holds"]


def module_of(cluster):
    return WorkerFolder(Path(cluster._record.places[0].folder))


def command(*words, cwd):
    done = subprocess.run([sys.executable, "-m", "dlnb", *words], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_jobs_with_one_output_keep_all_results_also_on_tomorrows_cluster(here, write, capsys):
    with dlnb.workers.local(name="twice") as cluster:
        results = [{"ckpt/model": "one"}, {"ckpt/model": "two"}, {"ckpt/other": "three"}, {"ckpt/model": "two"}]
        jobs = [cluster.submit(write, result, outputs="ckpt") for result in results]
        jobs[1].wait()
        jobs[0].wait()
        assert f"holds something else, so job 1's ckpt is in {here / 'twice-job-1/ckpt'}" in capsys.readouterr().err
        assert f"is in {here / 'twice-job-1/ckpt'}" in command("wait", "twice", "1", cwd=here).stderr
        jobs[3].wait()
    today = {"ckpt/model": "two", "twice-job-1/ckpt/model": "one", "twice-job-3/ckpt/other": "three"}
    assert read(here) == today
    with dlnb.workers.local(name="twice") as cluster:
        cluster.submit(write, {"ckpt/model": "five", "extra": "5"}, outputs="ckpt")._follow(lambda event: None)
    assert read(here) == today | {"twice-job-1.2/ckpt/model": "five", "twice-job-1.2/extra": "5"}


def test_a_job_that_goes_on_from_its_input_takes_its_place_unless_that_has_changed(cluster, here, write, capsys):
    def step():
        Path("ckpt/model").write_text(Path("ckpt/model").read_text() + "+")

    write({"ckpt/model": "0"})
    cluster.submit(step, inputs="ckpt", outputs="ckpt").wait()
    assert f"is now in {here / 'one-job-1/ckpt.before'}" in capsys.readouterr().err
    job = cluster.submit(step, inputs="ckpt", outputs="ckpt")
    write({"ckpt/model": "newer"})
    job.wait()
    assert read(here) == {"ckpt/model": "newer", "one-job-1/ckpt.before/model": "0", "one-job-2/ckpt/model": "0++"}


def test_get_and_put_replace_only_what_has_another_copy(cluster, here, write, capsys):
    write({"model.pt": "mine", "ckpt/weights": "sent"})
    cluster.run(write, {"model.pt": "theirs", "ckpt/weights": "trained", "ckpt/state": "adam"})
    assert cluster.get("model.pt") == cluster.get("model.pt") == [Path("model.2.pt")]
    assert f"is in {here / 'model.2.pt'}" in capsys.readouterr().err
    cluster.put("model.pt")  # The worker's own is fetched.
    cluster.put("ckpt")
    assert "is now in ckpt.replaced there" in capsys.readouterr().err
    write({"ckpt/weights": "sent again"})
    cluster.put("ckpt")
    trained = {"ckpt.replaced/weights": "trained", "ckpt.replaced/state": "adam"}
    assert read(module_of(cluster).files) == {"model.pt": "mine", "ckpt/weights": "sent again"} | trained
    cluster.terminate()
    local = {"model.pt": "mine", "model.2.pt": "theirs", "ckpt/weights": "sent again"}
    assert read(here) == local | {f"one-files/{name}": text for name, text in trained.items()}


def test_a_job_changes_only_its_own_copy_of_what_put_sent_and_that_is_its_result(cluster, here, write):
    def spoil():
        with Path("data/rows").open("r+") as file:
            file.write("X")
        Path("data/gone").unlink()
        Path("data/new").write_text("new")
        return Path("data/large").stat().st_ino

    def look():
        return {path.name: path.read_text() for path in Path("data").iterdir()}, Path("data/large").stat().st_ino

    data = {"rows": "abc", "gone": "kept", "large": "many rows"}
    write({f"data/{name}": text for name, text in data.items()})
    cluster.put("data")
    first, second = cluster.submit(spoil), cluster.submit(look)
    assert second.wait() == [(data, first.wait()[0])], "The unchanged file is not copied a second time."
    assert cluster.run(look)[0][0] == data and holds(cluster) == [1]
    write({"data/large": "more rows"})
    cluster.put("data")
    assert cluster.submit(look).wait()[0][0] == data | {"large": "more rows"}
    shutil.rmtree("data")
    cluster.terminate()
    assert read(here) == {"one-job-1/data/rows": "Xbc", "one-job-1/data/new": "new"}


def test_without_room_for_a_copy_no_job_reads_what_another_has_changed(cluster, here, write, monkeypatch):
    write({"large": "many rows", "small": "1"})
    cluster.put("large")
    cluster.put("small")
    cluster.submit(print).wait()
    home = module_of(cluster)
    job = JobFolder(home, 1)
    for folder in (job.work, home.folder / "spares"):
        shutil.rmtree(folder)
    job.work.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4))
        job_files.provide(home, job)
    assert [(job.work / name).samefile(home.files / name) for name in ("large", "small")] == [True, False]
    (job.work / "large").write_text("spoilt")
    job.update(damaged=job_files.take_back(home, job))
    with pytest.raises(dlnb.Error, match="Job 1 changed large.*Send it again"):
        cluster.submit(print).wait()
    cluster.put("large")
    assert cluster.submit(lambda: Path("large").read_text()).wait() == ["many rows"]
    assert cluster.get("job-1/large")[0].read_text() == "spoilt"


def test_holds_tell_whether_the_worker_has_the_only_copy_of_anything(here, write):
    def linger(gate):
        script = f"while [ ! -e '{gate}' ]; do sleep 0.05; done; echo late > late"
        subprocess.Popen(["sh", "-c", script])

    caches = ["a/__pycache__/x.pyc", ".cache/x", "hf/x", "hub/models--a--b/blobs/x", "env/pyvenv.cfg", "t/CACHEDIR.TAG"]
    write({"data": "rows"})
    with dlnb.workers.local(name="holding", env={"HF_HOME": "hf"}) as cluster:
        cluster.put("data")
        cluster.run(write, dict.fromkeys(caches, ""))
        cluster.submit(write, {"b/__pycache__/y.pyc": ""}).wait()
        assert holds(cluster) == [] and not list(cluster._record.folder.glob("*.unfetched"))
        assert cluster.run(os.listdir, module_of(cluster).folder / "holds") == [["files"]], (
            "A call holds while it runs."
        )

        cluster.run(write, {"ckpt/config": "same", "ckpt/model": "1"})
        assert holds(cluster) == ["files"]
        cluster.get("ckpt")
        assert holds(cluster) == []
        cluster.run(linger, here / "go")
        (here / "go").touch()
        until((module_of(cluster).folder / "holds/files").exists)  # With nobody asking.
        until(lambda: (module_of(cluster).files / "late").read_text())
        cluster.run(write, {"ckpt/model": "two"})

        job = cluster.submit(lambda: write({"out": "declared", "plot": "scrap"}) or 7, outputs="out")
        until(lambda: job.status == "finished")
        assert holds(cluster) == [2, "files"] and job.wait() == [7] and holds(cluster) == [2, "files"]
        cluster.get("job-2/plot")
        assert holds(cluster) == ["files"]
    assert read("holding-files") == {"ckpt/config": "same", "ckpt/model": "two", "late": "late\n"}
    assert not Path("holding-job-2").exists()


def test_after_the_command_has_terminated_it_a_job_answers_in_any_kernel(here, write, tmp_path_factory):
    def work(fails):
        print("epoch 1")
        write({"model": f"weights {fails}"})
        return 1 / (not fails)

    def endless():
        print("begun")
        time.sleep(600)

    server, cluster = tmp_path_factory.mktemp("server"), dlnb.workers.local(2, name="ended")
    cluster.run(lambda: os.environ["RANK"] == "1" and write({"plot": "curve"}))
    good, bad, running = cluster.submit(work, False), cluster.submit(work, True), cluster.submit(endless)
    until(lambda: running.logs().count("begun") == 2)
    said = command("terminate", "ended", cwd=server).stderr
    assert all(str(here / name) in said for name in ("ended-job-1", "ended-job-1.worker1", "ended-files.worker1"))
    assert read(here / "ended-job-1") == {"model": "weights False"} and read("ended-files.worker1") == {"plot": "curve"}
    assert not any(server.iterdir()) and "ended" not in repr(dlnb.workers.clusters())

    assert cluster.jobs() == [good, bad, running]
    for jobs in (cluster.jobs(), dlnb.workers.attach("ended").jobs()):
        assert [job.status for job in jobs] == ["finished", "failed", "cancelled"]
        assert jobs[0].wait() == [1.0, 1.0] and jobs[0].logs() == "[0] epoch 1\n[1] epoch 1\n"
        with pytest.raises(ZeroDivisionError):
            jobs[1].wait()
    assert "Rank 1 returned 1.0" in command("wait", "ended", "1", cwd=server).stdout
    assert command("logs", "ended", cwd=server).stdout == "[0] begun\n[1] begun\n"
    with pytest.raises(dlnb.Error, match="ended is terminated"):
        dlnb.workers.attach("ended").run(print)
    cluster.terminate()


def test_a_job_that_was_never_fetched_stays_the_last_and_is_lost(cluster, here):
    cluster.submit(lambda: "earlier").wait()
    cluster.submit(lambda: "later")
    cluster.terminate(fetch=False)
    earlier, later = dlnb.workers.attach("one").jobs()
    assert earlier.wait() == ["earlier"]
    with pytest.raises(ConnectionError, match="one ended before this job was fetched"):
        later.wait()
    assert command("list", "one", cwd=here).stdout.split()[-1] == "lost>"


def test_a_value_that_cant_be_unpickled_here_is_kept_and_does_not_stop_terminate(cluster, here):
    def work():
        Path("made_there.py").write_text("class Value: pass")
        return __import__("made_there").Value()

    job = cluster.submit(work)
    until(lambda: job.status == "finished")
    cluster.terminate()
    with pytest.raises(dlnb.Error, match="can't be unpickled here.*It is kept in"):
        job.wait()
    sys.path.append(str(here / "one-job-1"))  # The fixture restores the path.
    assert type(job.wait()[0]).__name__ == "Value"


def test_a_worker_that_was_started_again_runs_nothing_and_gives_up_what_a_job_had_written(cluster, here, write):
    def work():
        write({"ckpt/model": "so far", "notes": "too"})
        print("saved")
        time.sleep(600)

    cut, queued = cluster.submit(work, outputs="ckpt"), cluster.submit(write, {"never": ""})
    until(lambda: "saved" in cut.logs())
    home = module_of(cluster)
    cluster._workers[0].close_connections()
    (home.folder / "fetch-until").touch()
    processes.end(home.mark())
    for job, words in [(cut, "stopped while it ran"), (queued, "stopped before the job began")]:
        with pytest.raises(dlnb.Error, match=words):
            job.wait()
        assert job.status == "stopped"
    for start in (cluster.run, cluster.submit):
        with pytest.raises(dlnb.Error, match="only so that its results can be fetched. Terminate"):
            start(print)
    cluster.terminate()
    assert read(here) == {"ckpt/model": "so far", "one-job-1/notes": "too"}


def test_a_job_of_the_first_format_is_rescued_and_kept(cluster, here):
    home = module_of(cluster)
    shutil.copytree(SAMPLES / "job-v1", home.folder / "jobs/1")
    (home.files / "job-1").mkdir()
    (home.folder / "jobs/1/before.json").write_text("{}")
    for name in ("out", "other"):
        (home.files / "job-1" / name).write_text(name)
    cluster.terminate()
    (job,) = cluster.jobs()
    assert (job.wait(), job.logs()) == ([None], "epoch 1\n")
    assert read(here) == {"out": "out", "one-job-1/other": "other"}


def test_the_archive_and_a_workers_lists_of_version_1_are_read(cluster, here, monkeypatch):
    home = module_of(cluster)
    shutil.copytree(SAMPLES / "worker-v1", home.folder, dirs_exist_ok=True)
    for name in ("job-1/data", "data"):
        (home.files / name).parent.mkdir(exist_ok=True)
        (home.files / name).write_text("rows")
        os.utime(home.files / name, (1_700_000_000,) * 2)
    assert Results(home).origin() == "/home/user/project" and holds(cluster) == []
    assert job_files.take_back(home, JobFolder(home, 1)) == []

    with monkeypatch.context() as patch:
        patch.setenv("DLNB_HOME", str(here / "state"))
        shutil.copytree(SAMPLES / "archive-v1", job_archive.root())
        (job,) = dlnb.workers.attach("sample").jobs()
        assert (job.status, job.wait(), job.logs()) == ("finished", [{"loss": 0.5}], "epoch 1\n")
        assert job_archive.rescued() == [[Path("/home/user/project/sample-files")]]


@pytest.mark.parametrize("role", [False, True])
def test_two_jobs_with_one_output_in_s3_keep_both_results(cloud, write, capsys, role):
    s3 = cloud.client("s3")
    s3.create_bucket(Bucket="same")
    s3.put_object(Bucket="same", Key="a b/ckpt-other", Body=b"no part of it")
    with dlnb.workers.local(name="role") if role else dlnb.workers.ec2("m5.large") as cluster:
        jobs = [cluster.submit(write, {"ckpt/model": text}, outputs="s3://same/a b/ckpt") for text in "AB"]
        jobs[1].wait()
        beside = f"a b/ckpt.job-2-{cluster._record.id}"
        assert f"was taken, so job 2's ckpt is in s3://same/{beside}." in capsys.readouterr().err
    found = [s3.get_object(Bucket="same", Key=f"{key}/model")["Body"].read() for key in ("a b/ckpt", beside)]
    assert found == [b"A", b"B"]


@pytest.mark.parametrize("role", [False, True])
@pytest.mark.parametrize("file", ["ckpt", "ckpt/model"])
def test_a_job_that_spoils_its_input_in_s3_leaves_the_old_version(cloud, role, file):
    def half_written(file):
        Path(file).write_text("hal")
        raise OSError("The disk is full.")

    s3, bucket = cloud.client("s3"), f"chain-{int(role)}-{len(file)}"
    s3.create_bucket(Bucket=bucket)
    s3.put_object(Bucket=bucket, Key=file, Body=b"whole")
    with dlnb.workers.local(name="role") if role else dlnb.workers.ec2("m5.large") as cluster:
        job = cluster.submit(half_written, file, inputs=f"s3://{bucket}/ckpt", outputs=f"s3://{bucket}/ckpt")
        with pytest.raises(OSError, match="disk is full"):
            job.wait()
        before = f"ckpt.before.job-1-{cluster._record.id}"
        assert f"is kept as s3://{bucket}/{before}" in job.logs()
    found = [s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in (file, file.replace("ckpt", before))]
    assert found == [b"hal", b"whole"]
