"""A machine that has lost its state folder, as a recycled Colab runtime has, and still has the AWS login."""

import shutil
import time
from pathlib import Path

import pytest
import torch

import dlnb
from dlnb.core.home import state_folder
from dlnb.workers.aws import bills, inventory, shutdown, tags
from dlnb.workers.launch import ec2_wait
from dlnb.workers.state import cluster_record
from tests.support.waiting import until


def recycle(cluster):
    shutdown.finish_all()
    cluster._end()
    shutil.rmtree(state_folder())
    dlnb.workers.cluster._open.clear()


def work():
    Path("model").write_text("weights")
    return 7


@pytest.mark.parametrize("stopped", [False, True])
def test_it_gets_the_cluster_and_its_results_back(cloud, tmp_path, monkeypatch, stopped):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    cluster = dlnb.workers.ec2("m5.large", 2, name="night")
    cluster.run(lambda: Path("notes").write_text("from a call"))
    job = cluster.submit(work, outputs="model")
    until(lambda: job.status == "finished")
    recycle(cluster)
    assert not (project / "model").exists()
    for instance in cloud.instances() if stopped else ():
        cloud.stop(instance, "Client.InstanceInitiatedShutdown")
    cloud.address = "203.0.113.99"
    with pytest.raises(FileExistsError, match="%ec2 attach night"):
        dlnb.workers.ec2("m5.large", 2, name="night")

    again = dlnb.workers.attach("night")
    for machine in cloud.machines.values():
        (machine.root / "pushed").unlink()  # Instance Connect admits a key only for a minute.
    for worker in again._workers:
        worker.close_connections()
    assert "203.0.113.99/32" in str(cloud.client("ec2").describe_security_groups())
    assert again.jobs()[0].wait() == [7, 7] and (project / "model").read_text() == "weights"
    assert stopped or again.run(lambda: 1) == [1, 1]
    again.terminate()
    assert [path.read_text() for path in project.glob("night-files*/notes")] == ["from a call"] * 2
    assert not (cloud.instances() or cloud.groups()) and len(cloud.launches) == 1


def test_a_refusal_leaves_nothing_here_and_the_cluster_as_it_was(cloud):
    recycle(dlnb.workers.ec2("m5.large", name="night"))
    cloud.refuse = lambda action, form: action == "SendSSHPublicKey" and "AccessDeniedException"
    with pytest.raises(PermissionError, match="ec2-instance-connect:SendSSHPublicKey"):
        dlnb.workers.attach("night")
    assert cluster_record.every() == [] and cloud.states() == ["running"]
    cloud.refuse = lambda action, form: None
    assert dlnb.workers.attach("night").run(lambda: 1) == [1]


def test_naming_the_cluster_does_not_take_it_from_the_machine_that_launched_it(cloud, tmp_path):
    recycle(dlnb.workers.ec2("m5.large", name="night"))
    cloud.address = "203.0.113.99"
    model, data = torch.nn.Sequential(torch.nn.Linear(2, 2)), [(torch.ones(2, 2), torch.ones(2, 2))]
    for how in ({}, {"background": True, "save": tmp_path / "run"}):
        with pytest.raises(dlnb.Error, match="`%ec2 attach night` gets it back"):
            dlnb.fit(model, data, loss="mse", on="night", **how)
    with pytest.raises(dlnb.Error, match="`%ec2 attach night` gets it back"):
        dlnb.last_run("night")
    assert "203.0.113.99" not in str(cloud.client("ec2").describe_security_groups()) and cluster_record.every() == []


@pytest.fixture
def move(cloud, tmp_path, monkeypatch):
    """Goes on as another machine, with a state folder and a project of its own."""

    def to(name, leaving=None):
        shutdown.finish_all()
        if leaving:
            leaving._end()
        dlnb.workers.cluster._open.clear()
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setenv("DLNB_HOME", str(tmp_path / f"{name}-state"))
        monkeypatch.chdir(tmp_path / name)

    return to


def finished(cluster):
    job = cluster.submit(work, outputs="model")
    until(lambda: job.status == "finished")
    return cluster


@pytest.mark.parametrize("action", ["list", "launch", "terminate"])
def test_the_first_machine_keeps_the_results_of_the_second(cloud, move, action):
    move("laptop")
    move("colab", dlnb.workers.ec2("m5.large", name="night"))
    move("laptop", finished(dlnb.workers.attach("night")))
    cloud.stop(cloud.instances()[0], "Client.InstanceInitiatedShutdown")
    if action == "list":
        dlnb.workers.clusters()
    if action == "launch":
        with pytest.raises(FileExistsError, match="may hold results"):
            dlnb.workers.ec2("m5.large", name="night")
    assert cloud.states() == ["stopped"]
    cluster = dlnb.workers.cluster.cluster_of(cluster_record.named("night"))
    cluster.terminate()
    assert not cloud.instances() and [path.read_text() for path in Path("..").glob("*/model")] == ["weights"]


def test_new_work_sets_a_worker_to_stop_after_another_machine_set_it_to_terminate(cloud, move):
    move("laptop")
    move("colab", finished(dlnb.workers.ec2("m5.large", name="night")))
    (cluster := dlnb.workers.attach("night")).jobs()[0].wait()
    move("laptop", cluster)
    assert cloud.behaviors() == ["terminate"]
    finished(dlnb.workers.attach("night"))
    assert cloud.behaviors() == ["stop"]


def test_the_launch_line_finds_the_cluster_unchanged_after_a_recycle(cloud, monkeypatch):
    line = {"name": "night", "disk": 150, "region": "us-east-1"}
    dlnb.workers.ec2("m5.large", max_time="1h", **line)
    (cluster := dlnb.workers.ec2("m5.large", max_time="2h", **line))._extend("6h", print)
    deadline = cluster._record.ec2.deadline
    recycle(cluster)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    with pytest.raises(FileNotFoundError, match="--region all"):
        dlnb.workers.attach("night")
    with pytest.raises(FileExistsError, match="%ec2 attach night"):
        dlnb.workers.ec2("m5.large", max_time="2h", **line)
    dlnb.workers.attach("night")
    assert dlnb.workers.ec2("m5.large", max_time="2h", **line)._record.ec2.deadline == deadline


def test_a_list_warns_of_an_overdue_worker_that_it_has_no_keys_for(cloud, monkeypatch, capsys):
    recycle(dlnb.workers.ec2("m5.large", name="night"))
    monkeypatch.setattr(inventory, "_OVERDUE", -9 * 3600)
    dlnb.workers.clusters()
    assert cloud.states() == ["running"] and "probably frozen. It is billing" in capsys.readouterr().err


def test_an_interrupted_launch_ends_instances_that_no_listing_shows_yet(cloud, monkeypatch):
    hidden = []  # One entry for each listing that still lags.

    def interrupt(*_):
        hidden.extend([True] * 4)
        raise KeyboardInterrupt

    for name in ("instances", "groups"):
        real = getattr(tags, name)
        monkeypatch.setattr(tags, name, lambda *args, real=real: [] if hidden and hidden.pop() else real(*args))
    monkeypatch.setattr(ec2_wait, "await_all", interrupt)
    with pytest.raises(KeyboardInterrupt):
        dlnb.workers.ec2("m5.large")
    assert len(cloud.launches) == 1 and not (cloud.instances() or cloud.groups())


def test_an_overdue_worker_stays_in_the_status_bar_until_aws_confirms_its_end(cloud):
    record = dlnb.workers.ec2("m5.large", spot=True)._record
    record.cloud.deadline = time.time() - 1
    record.save()
    cloud.refuse = lambda action, form: "RequestExpired"
    (bill,) = bills.current()
    assert (bill.workers, bill.deadline) == (1, 0) and "probably ended. Your AWS login has expired" in bill.doubt
    cloud.refuse = lambda action, form: None
    cloud.end(cloud.instances()[0], "Client.InstanceInitiatedShutdown")
    assert bills.current() == []


def test_a_cluster_without_the_tag_says_what_can_be_done(cloud):
    recycle(dlnb.workers.ec2("m5.large", name="night"))
    cloud.client("ec2").delete_tags(Resources=[cloud.instances()[0].id], Tags=[{"Key": tags.ACCESS}])
    with pytest.raises(dlnb.Error, match="an earlier dlnb launched it.*fetch=False"):
        dlnb.workers.attach("night")


@pytest.mark.parametrize("spot", [False, True])
def test_a_list_shuts_down_an_instance_that_outlives_its_deadline(cloud, monkeypatch, capsys, spot):
    dlnb.workers.ec2("m5.large", name="frozen", spot=spot).run(work)
    dlnb.workers.clusters()
    assert cloud.states() == ["running"]
    monkeypatch.setattr(inventory, "_OVERDUE", -9 * 3600)
    dlnb.workers.clusters()
    assert cloud.states() == ["terminated" if spot else "stopped"] and "probably frozen" in capsys.readouterr().err


def test_a_list_without_credentials_does_not_say_that_nothing_is_up(cloud, monkeypatch):
    assert repr(dlnb.workers.clusters()) == "No cluster is up."
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "may be up. No AWS credentials were found." in repr(dlnb.workers.clusters())


def test_a_gpu_without_its_driver_is_refused_or_reported(cloud, capsys):
    for kind, driver in [("g6f.large", "GRID"), ("p3dn.24xlarge", "proprietary")]:
        with pytest.raises(ValueError, match=f"{driver} driver.*`image`"):
            dlnb.workers.ec2(kind)
    assert not cloud.launches
    dlnb.workers.ec2("g5.xlarge")
    assert "has 1 GPU, but a worker finds 0" in capsys.readouterr().err


def test_an_absurd_number_of_local_workers_is_refused():
    with pytest.raises(ValueError, match="`count` is 100,000, and this machine has room for"):
        dlnb.workers.local(100_000)
