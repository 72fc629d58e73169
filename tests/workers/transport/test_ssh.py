import os
import signal
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import dlnb
from dlnb.workers.jobs import job
from dlnb.workers.transport import connection
from tests.support import sshd
from tests.support.waiting import until


@pytest.fixture(scope="module")
def cluster(machines):
    for machine in machines:
        (machine.root / "home/.bashrc").write_text("echo Welcome")
    with dlnb.workers.ssh([machine.host for machine in machines]) as launched:
        yield launched


def test_each_host_gets_this_dlnb_reports_its_hardware_and_opens_no_port(cluster, machines):
    for machine, path in zip(machines, cluster.run(lambda: dlnb.__file__), strict=True):
        assert Path(path).is_relative_to(machine.root) and Path(path).read_text() == Path(dlnb.__file__).read_text()
        ours = until(lambda machine=machine: machine.processes("daemon") and machine.processes("dlnb.workers"))
        assert [each for process in ours for each in sshd.connections(process)] == []
    worker = until(lambda: (found := cluster._status().workers[1]).use and found)
    assert worker.place.cpus >= 1 and 0 < worker.use["memory"] < worker.place.memory


def test_ddp_on_two_workers_gives_the_weights_of_the_plain_loop(cluster):
    def train(model, x, y, shared):
        import torch.distributed as dist

        if shared:
            dist.init_process_group("gloo")
            x, y = x.chunk(2)[dist.get_rank()], y.chunk(2)[dist.get_rank()]
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if shared else model
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(wrapped(x), y).backward()
            optimizer.step()
        return model.state_dict()

    given = torch.nn.Linear(4, 2), torch.randn(16, 4), torch.randn(16, 2)
    results = cluster.submit(train, *given, True).wait()
    torch.testing.assert_close(results, [train(*given, False)] * 2)


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_multi_worker_mirrored_strategy_on_two_workers_descends_as_one_would(cluster, here):
    (here / "mirrored.py").write_text("""
import os
import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)
target = [1.0, 5.0][int(os.environ["RANK"])]
def step():
    with tf.GradientTape() as tape:
        loss = (weight - target) ** 2
    weight.assign_sub(0.25 * tape.gradient(loss, weight))
for _ in range(3):
    strategy.run(tf.function(step))
print("replicas", strategy.num_replicas_in_sync, "weight", weight.numpy())
""")
    submitted = cluster.submit("mirrored.py")
    submitted.wait()
    assert submitted.logs().count(f"replicas 2 weight {3 * (1 - 0.5**3)}") == 2


def test_a_job_outlives_its_connections_and_a_silent_worker_is_lost(cluster, machines, here, monkeypatch):
    def work():
        while not (here / "go").exists():
            time.sleep(0.02)
        return "done"

    submitted = cluster.submit(work)
    until(lambda: submitted.status == "running")
    monkeypatch.setattr(connection, "SILENCE", 3)
    monkeypatch.setattr(job, "RECONNECTING", 0)
    cluster._workers[1].close_connections()
    assert submitted.status == "running"
    frozen = machines[1].processes("agent.connection.gateway")
    for process in frozen:
        process.suspend()
    with pytest.raises(ConnectionError, match=r"(?s)Worker 1 .* has been silent for 3 s.*may still be running"):
        submitted.wait()
    assert "degraded" in repr(cluster)
    monkeypatch.undo()
    for machine in machines:
        machine.cut_connections()
    (here / "go").touch()
    assert submitted.wait() == ["done"] * 2 and ", up" in repr(cluster)


def test_a_call_whose_worker_dies_is_an_error_and_not_a_hang(cluster):
    def work():
        if os.environ["RANK"] == "1":
            os.kill(os.getppid(), signal.SIGKILL)
        else:
            time.sleep(600)

    with pytest.raises(ConnectionError, match=r"(?s)Worker 1 .* can't be reached.*cluster.submit"):
        cluster.run(work)
    assert cluster.run(lambda: 1) == [1, 1]


def test_an_unknown_or_changed_host_key_and_a_wrong_login_get_their_fix(machines, tmp_path, monkeypatch):
    usual = Path(os.environ["DLNB_SSH_CONFIG"]).read_text().splitlines()
    other = sshd.make_key(tmp_path / "other")
    (tmp_path / "changed").write_text(f"[{machines[0].address}]:{machines[0].port} {other}")
    for lines, words in [
        ([f"UserKnownHostsFile {tmp_path}/none", usual[-2]], "once from a terminal"),
        ([f"UserKnownHostsFile {tmp_path}/changed", usual[-2]], "host key has changed"),
        ([usual[-1], f"IdentityFile {tmp_path}/other"], "ssh-copy-id"),
    ]:
        monkeypatch.setenv("DLNB_SSH_CONFIG", sshd.client_config(tmp_path / "config", *lines))
        with pytest.raises(ConnectionError, match=words):
            dlnb.workers.ssh(machines[0].host, name="refused")
    assert "refused" not in repr(dlnb.workers.clusters())


@pytest.mark.parametrize("host", ["-oProxyCommand=true", "a b", "host; true", "", None])
def test_a_host_cannot_pass_options_to_ssh(host):
    with pytest.raises(ValueError, match="is not a host"):
        dlnb.workers.ssh([host])
