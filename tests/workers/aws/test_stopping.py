"""An on-demand worker that holds results stops at its limits, and is started again to fetch them."""

import itertools
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import dlnb
from dlnb.core.errors import Lost
from dlnb.workers.aws import bills, restart, shutdown, tags, user_data
from dlnb.workers.protocol.events import ignore
from dlnb.workers.state import instance_list
from dlnb.workers.transport import parallel
from tests.support.cloud import ticks
from tests.support.waiting import until

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.usefixtures("cloud")


def new_kernel():
    shutdown.finish_all()
    dlnb.workers.cluster._open.clear()


def reach_max_time(cloud, cluster):
    for index in range(len(cluster)):
        (cloud.guard(cluster, index) / "deadline").write_text("1")
    cluster._record.cloud.deadline = time.time() - 1
    cluster._record.save()
    until(lambda: "running" not in cloud.states())


def use_up_the_short_deadline(folder):
    (folder / "fetch-until").write_text("1")
    until(lambda: os.utime(folder / "busy", (1, 1)) or (folder / "off").exists())


def test_it_stops_when_idle_and_a_new_kernel_fetches_from_its_new_address(cloud, tmp_path, capsys):
    def work():
        while not (tmp_path / "go").exists():
            time.sleep(0.02)
        Path("model").write_text("weights")
        print("trained")
        return "precious"

    cluster = dlnb.workers.ec2("m5.large", name="night")
    assert cloud.behaviors() == ["terminate"] and "$8.00 a month" in capsys.readouterr().err
    job, folder, address = cluster.submit(work, outputs="model"), cloud.guard(cluster), cluster._record.places[0].host
    assert cloud.behaviors() == ["stop"] and "stops at idle or max_time" in capsys.readouterr().err
    until(lambda: job.status == "running")
    (folder / "idle").write_text("6")
    ticks(folder, 7)
    assert cloud.states() == ["running"], "A running job is not idle."
    (tmp_path / "go").touch()
    until(lambda: cloud.states() == ["stopped"])
    assert job.status == "stopped" and repr(cluster).endswith("stopped, $8.00 a month for disks>")
    with pytest.raises(dlnb.Error, match="stopped itself, at its idle limit"):
        cluster.run(print)

    new_kernel()
    assert re.search(r"night +stopped .* \$0.00 +at most \$\S+ +\$8.00 a month", repr(dlnb.workers.clusters()))
    assert [(bill.workers, bill.hourly, bill.stopped, bill.monthly) for bill in bills.current()] == [(0, 0, 1, 8)]
    with pytest.raises(FileExistsError, match="night has stopped, and may hold results"):
        dlnb.workers.ec2("m5.large", name="night")
    cloud.refuse = lambda action, form: action == "StartInstances" and "InsufficientInstanceCapacity"
    for action in (lambda: dlnb.workers.attach("night"), job.wait, lambda: cluster.__exit__(None, None, None)):
        with pytest.raises(dlnb.Error, match="no capacity for a m5.large.*keeps the results.*modify-instance"):
            action()
    assert cloud.states() == ["stopped"] and cluster._record.exists_here

    cloud.refuse, cloud.address = lambda action, form: None, "203.0.113.99"  # This machine has moved too.
    cluster = dlnb.workers.attach("night")
    assert cluster._record.places[0].host != address and "SSH is now open to 203.0.113.99" in capsys.readouterr().err
    assert "up to fetch" in repr(cluster) and 0 < int((folder / "fetch-until").read_text()) - time.time() <= 600
    for refused in (cluster.run, cluster.submit, lambda _: cluster._extend("1h", ignore)):
        with pytest.raises(dlnb.Error, match="only so that results can be fetched"):
            refused(print)
    assert job.wait() == ["precious"], "The first kernel follows it to its new address."
    assert (tmp_path / "model").read_text() == "weights" and job.logs() == "trained\n"
    assert cloud.behaviors() == ["terminate"] and int((folder / "fetch-until").read_text()) - time.time() <= 121
    use_up_the_short_deadline(folder)
    assert cloud.states() == ["terminated"] and dlnb.workers.clusters() == [] and not cloud.groups()


def test_a_log_and_an_error_outlast_idle_and_the_clusters_own_end(cloud, tmp_path):
    (tmp_path / "score.py").write_text("print('accuracy 0.93')")
    cluster = dlnb.workers.ec2("m5.large", 2, name="quiet")
    cluster.submit("score.py")
    failing = cluster.submit(lambda: 1 / (os.environ["RANK"] == "0") and None)
    until(lambda: failing.status == "failed")
    cluster._provider.results_fetched(cluster._workers)
    for index in range(2):
        (cloud.guard(cluster, index) / "idle").write_text("1")
    until(lambda: cloud.states() == ["stopped", "terminated"])

    new_kernel()
    cluster = dlnb.workers.attach("quiet")
    for _ in range(2):  # The second time, the last worker has terminated itself.
        printing, failing = cluster.jobs()
        assert printing.wait() == [None, None] and "[0] accuracy 0.93" in printing.logs()
        with pytest.raises(ZeroDivisionError):
            failing.wait()
        if cloud.instances():
            use_up_the_short_deadline(cloud.guard(cluster))
            cluster = dlnb.workers.attach("quiet")
    assert cloud.states() == ["terminated", "terminated"] and not cloud.groups()


def test_after_max_time_it_runs_no_jobs_and_stops_again_if_its_client_dies(cloud, tmp_path, monkeypatch):
    def work():
        Path("half").write_text("done")
        print("begun", flush=True)
        time.sleep(600)

    cluster = dlnb.workers.ec2("m5.large", name="late")
    folder, first = cloud.guard(cluster), cluster.submit(work)
    cluster.submit((tmp_path / "ran").touch)
    until(lambda: "begun" in first.logs())
    # The power goes in mid-job, and the deadline passes while it is off.
    cloud.stop(cloud.instances()[0], "Client.InstanceInitiatedShutdown", "stopping")
    (folder / "deadline").write_text("1")

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(restart, "_await_addresses", lambda *_: sys.exit())
        cluster._provider.start_stopped(cluster._workers, ignore)
    ticks(folder, 1)
    assert not (folder / "off").exists() and 0 < int((folder / "fetch-until").read_text()) - time.time() <= 600
    (folder / "busy").touch()
    (folder / "fetch-until").write_text("1")
    ticks(folder, 1)
    assert not (folder / "off").exists(), "A transfer may finish."
    assert "up to fetch" in repr(dlnb.workers.clusters())
    use_up_the_short_deadline(folder)
    assert cloud.states() == ["stopped"]

    done = subprocess.run([sys.executable, "-m", "dlnb", "terminate", "late"], capture_output=True, text=True)
    assert done.returncode == 0 and str(tmp_path / "late-job-1") in done.stderr, done.stderr
    assert (tmp_path / "late-job-1/half").read_text() == "done" and not (tmp_path / "ran").exists()
    assert cloud.states() == ["terminated"] and not cloud.groups()


def test_a_detached_runs_checkpoint_outlasts_max_time(cloud, tmp_path):
    from tests.support.plain import mlp
    from tests.support.ranks import assert_unbroken

    program = f"""
import os, time, dlnb
from tests.support.ranks import DATA, LINE
from tests.support.plain import mlp, sgd

def prepare(batch):
    time.sleep(0.05)
    return batch

model = mlp()
options = dict(on="night", background=True, save={str(tmp_path / "saved")!r}, prepare=prepare, steps=10**6)
dlnb.fit(model, DATA, optimizer=sgd(model), **options, **LINE)
os.kill(os.getpid(), 9)
"""
    cluster = dlnb.workers.ec2("m5.large", name="night")
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -9
    (job,) = cluster.jobs()
    until(lambda: b"loss" in job._read(cluster._workers[0], 0, 1 << 20, journal=True)[1])
    (cloud.guard(cluster) / "deadline").write_text(str(round(time.time() + 200)))  # The job gets its warning.
    until(lambda: job.status == "stopped")
    reach_max_time(cloud, cluster)
    assert cloud.states() == ["stopped"] and not (tmp_path / "saved/checkpoint.json").exists()

    new_kernel()
    model = dlnb.load(tmp_path / "saved", mlp(seed=7))
    with pytest.warns(match="stopped early, since the cluster is about to reach its max_time"):
        run = dlnb.last_run("night").wait()
    assert_unbroken(run, model, len(run.losses))
    assert run.losses and cloud.behaviors() == ["terminate"]
    dlnb.workers.attach("night").terminate()


def test_calls_ask_aws_once_and_only_a_worker_that_is_known_to_be_empty_is_terminated(cloud, tmp_path, monkeypatch):
    cluster = dlnb.workers.ec2("m5.large", 2, name="pair")

    def empty():
        return [instance_list.read(cluster._record)[place.instance].empty for place in cluster._record.places]

    monkeypatch.setattr(shutdown, "LINGER", 600)
    cluster.run(int)
    cloud.calls.clear()
    cluster.run(int)
    until(lambda: empty() == [True, True])
    cluster.run(int)
    assert cloud.calls == [] and cloud.behaviors() == ["stop", "stop"]

    with dlnb.workers.cluster.provider_of(cluster._record).expect_results(cluster._workers, ignore):
        cluster._provider.results_fetched(cluster._workers)
        assert empty() == [False, False] and cloud.behaviors() == ["stop", "stop"], "Another kernel is at work."
    cloud.refuse = lambda action, form: "RequestExpired"
    cluster._provider.results_fetched(cluster._workers)
    cloud.calls.clear()
    cluster.run(int)
    assert cloud.calls == [] and cloud.behaviors() == ["stop", "stop"], "With an expired login, they still stop."
    cloud.refuse = lambda action, form: None
    monkeypatch.setattr(shutdown, "LINGER", 0)
    cluster.run(int)
    until(lambda: cloud.behaviors() == ["terminate", "terminate"])

    monkeypatch.setattr(shutdown, "LINGER", 600)
    shutdown.finish_all()
    cluster.run(lambda: os.environ["RANK"] == "1" and Path("notes").write_text("mine"))
    until(lambda: empty() == [True, False])
    reach_max_time(cloud, cluster)
    assert cloud.states() == ["stopped", "stopped"] and bills.current()[0].monthly == 16
    assert re.search(r"pair +stopped .* \$8.00 a month", repr(dlnb.workers.clusters()))
    assert cloud.states() == ["terminated", "stopped"]
    with pytest.raises(dlnb.Error, match="It runs no more work"):
        dlnb.workers.launch.find_clusters.attach("pair", ignore)._provider.expect_results(cluster._workers, ignore)
    assert cloud.states() == ["terminated", "stopped"], "Work is no reason to start it."
    assert [path.read_text() for path in cluster.get("notes")] == ["mine"]

    # It now holds nothing, so the same line launches a new cluster.
    assert dlnb.workers.ec2("m5.large", name="pair") is not cluster
    assert cloud.states() == ["terminated", "terminated", "running"]


@pytest.mark.parametrize("kind", ["spot", "old policy", "old guard"])
def test_a_worker_that_cannot_stop_says_so_and_is_spared_when_idle(cloud, kind, monkeypatch, capsys, tmp_path):
    if kind == "old policy":
        new = ("ModifyInstanceAttribute", "StartInstances", "StopInstances")
        cloud.refuse = lambda action, form: action in new and "UnauthorizedOperation"
    with monkeypatch.context() as patch:
        if kind == "old guard":
            launch_as_released(patch)
        cluster = dlnb.workers.ec2("m5.large", name="mortal", spot=kind == "spot")
    if kind == "old guard":
        (cluster._record.folder / "instances.json").unlink()
    assert ("a month" in capsys.readouterr().err) == (kind != "spot")
    cause = {"spot": "A spot instance can't", "old policy": "ec2:ModifyInstanceAttribute", "old guard": "earlier dlnb"}
    jobs = []
    for _ in range(2):
        jobs.append(cluster.submit(lambda: "precious"))
        assert re.search(f"{cause[kind]}.*terminates at its max_time", capsys.readouterr().err)
    cloud.calls.clear()
    cluster.run(int)
    assert cloud.calls == [] and capsys.readouterr().err == ""
    until(lambda: jobs[1].status == "finished")
    (folder := cloud.guard(cluster)).joinpath("idle").write_text("1")
    ticks(folder, 3)
    assert cloud.states() == ["running"] and cloud.behaviors() == ["terminate"]
    (folder / "idle").write_text("600")

    if kind == "old policy":
        cloud.refuse = lambda action, form: None
        dlnb.workers.attach("mortal")
        assert cloud.behaviors() == ["stop"] and "now stop at their limits" in capsys.readouterr().err
    if kind == "old guard":  # Its owner stops it in the console.
        cloud.stop(cloud.instances()[0])
        new_kernel()
        assert re.search("mortal +stopped .* price unknown", repr(dlnb.workers.clusters()))
        deadline = cluster._record.cloud.deadline
        reach_max_time(cloud, cluster)
        with pytest.raises(dlnb.Error, match="would shut down as it boots"):
            cluster.terminate()
        (folder / "deadline").write_text(str(deadline))
        cluster._record.cloud.deadline = deadline
        cluster._record.save()
    cluster.terminate()
    assert [job.wait() for job in jobs] == [["precious"]] * 2 and cloud.states() == ["terminated"]


def test_every_restarted_worker_that_never_answers_is_stopped_again(cloud, monkeypatch):
    cluster = dlnb.workers.ec2("m5.large", 2)
    cluster.submit(lambda: "precious")
    for instance in cloud.instances():
        cloud.stop(instance)
    for guard in (cloud.guard(cluster, 0), cloud.guard(cluster, 1)):
        (guard / "no-systemd").touch()  # So it comes up with no guard.
        os.utime(guard / "alive", (1, 1))
    pauses, tries = parallel.pauses, [1, 4]  # One worker gives up long before the other.
    monkeypatch.setattr(parallel, "pauses", lambda limit: itertools.islice(pauses(limit), tries.pop()))
    with pytest.raises(TimeoutError, match="It is stopped again. It keeps its disk"):
        dlnb.workers.attach(cluster.name)
    assert cloud.states() == ["stopped"] * 2


def test_a_fetch_restores_terminate_even_during_a_background_check(cloud, monkeypatch):
    cluster, checking, check = dlnb.workers.ec2("m5.large"), threading.Event(), shutdown.Shutdown._check

    def slow_check(self, worker, tell_aws):
        if not tell_aws:
            checking.set()
            time.sleep(3)
        check(self, worker, tell_aws)

    monkeypatch.setattr(shutdown.Shutdown, "_check", slow_check)
    job = cluster.submit(lambda: 1)
    assert checking.wait(60) and job.wait() == [1] and cloud.behaviors() == ["terminate"]


def launch_as_released(patch):
    """With the guard and the tags of dlnb 0.1."""
    compose, listed = user_data.compose, tags.listed

    def with_old_guard(cloud, *keys):
        header, _, body = compose(cloud, *keys).partition("\n")
        config, guard = json.loads(body), (ROOT / "tests/samples/guard-v1.sh").read_text()
        values = {"FOLDER": "/var/lib/dlnb", "DEADLINE": cloud.deadline, "IDLE": round(cloud.idle)}
        values["SHUTDOWN"] = os.environ["DLNB_SHUTDOWN"]
        config["write_files"][0]["content"] = re.sub("@([A-Z]+)@", lambda found: str(values[found[1]]), guard)
        return f"{header}\n{json.dumps(config)}"

    new = (tags.COUNT, tags.MONTHLY, tags.RESTARTS)
    patch.setattr(user_data, "compose", with_old_guard)
    patch.setattr(tags, "listed", lambda marks: listed({key: marks[key] for key in marks if key not in new}))


def test_a_worker_that_cannot_say_that_it_stops_is_set_to_stop_again(cloud, monkeypatch):
    monkeypatch.setattr(shutdown, "LINGER", 600)
    cluster = dlnb.workers.ec2("m5.large")
    cluster.run(int)
    ask = parallel.Parallel.ask

    def unanswered(self, do, **arguments):
        return [Lost("No answer.") for _ in self._workers] if do == "is_set_to_stop" else ask(self, do, **arguments)

    monkeypatch.setattr(parallel.Parallel, "ask", unanswered)
    cloud.calls.clear()
    cluster.run(int)
    assert "ModifyInstanceAttribute" in str(cloud.calls) and cloud.behaviors() == ["stop"]
