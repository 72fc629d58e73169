"""`on=cluster`, across real SSH and a fake AWS."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.nn.functional as F
from torch import nn

import dlnb
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from tests.support import sshd
from tests.support.plain import assert_same, mlp, plain_loop, sgd
from tests.support.ranks import DATA, LINE, assert_unbroken, ranks
from tests.support.waiting import until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
_DYING = """
import os, sys, dlnb
from tests.support.ranks import DATA, LINE
from tests.support.plain import mlp, sgd

def data():
    for step, batch in enumerate(DATA * 9):
        yield batch if step < 7 else os.kill(os.getpid(), 9)

model = mlp()
dlnb.fit(model, data(), optimizer=sgd(model), on="left", stages=2, save=sys.argv[1], **LINE)
"""


def test_two_ssh_hosts_in_separate_network_namespaces(needs_sshd, tmp_path, monkeypatch, capsys):
    class Where(nn.Module):
        def forward(self, value):
            if "RANK" in os.environ:
                print(Path("/proc/self/ns/net").readlink())
            return value

    model = nn.Sequential(Where(), *mlp(nn.Linear(8, 8)), Where())
    model[4].weight = model[3].weight
    reference, options = copy.deepcopy(model), {"balance": [4, 4], "clip": 0.1} | LINE
    with sshd.namespaces() as spaces, sshd.hosts(tmp_path, 2, spaces=spaces) as (machines, config):
        monkeypatch.setenv("DLNB_SSH_CONFIG", config)
        with dlnb.workers.ssh([machine.host for machine in machines]) as cluster:
            run = dlnb.fit(model, DATA, optimizer=sgd(model), on=cluster, **options)
            until(lambda: not any(machine.processes("dlnb.workers.agent.ranks.rank_main") for machine in machines))
        networks = {f"[{n}] {Path(space[1].removeprefix('--net=')).readlink()}" for n, space in enumerate(spaces)}
    assert set(capsys.readouterr().out.splitlines()) == networks
    assert_same(run.losses, plain_loop(reference, DATA, F.cross_entropy, sgd(reference), clip=0.1))
    assert_same(model, reference)


def test_on_ec2_a_spot_notice_saves_first_and_the_other_instance_finishes(cloud):
    def warn(run, logs):
        if logs["step"] == 5:
            (Path(cluster._record.places[0].folder) / "spot-notice").touch()
            until(run._trainer.engine._client.leaving)
        seen.append(
            (logs["step"], run.plan.stages, CheckpointFolder(Path("saved")).read()["step"] if logs["step"] > 5 else 0)
        )

    model, seen, options = mlp(), [], {"stages": 2, "steps": 7, "save": "saved", "save_every": 100} | LINE
    with dlnb.workers.ec2("m5.large", 2, spot=True) as cluster, pytest.warns(match="Worker 0.*about to end.*spot"):
        run = dlnb.fit(model, DATA, optimizer=sgd(model), on=cluster, callbacks=[warn], **options)
    assert_unbroken(run, model, 7)
    assert seen[4:] == [(5, 2, 0), (6, 1, 5), (7, 1, 5)] and not cloud.instances()


@pytest.mark.parametrize("terminated", [False, True])
def test_when_the_kernel_dies_the_ranks_save_and_stop_and_a_resume_takes_that_up(tmp_path, monkeypatch, terminated):
    def holds():
        return [worker.ask("status")["holds"] for worker in cluster._workers]

    save, model, seen = tmp_path / "saved", mlp(seed=9), []
    options = {"save": save, "resume": True, "callbacks": [lambda run, logs: seen.append(logs["step"])]} | LINE
    monkeypatch.chdir(tmp_path)
    with dlnb.workers.local(2, name="left") as cluster:
        dying = subprocess.run([sys.executable, "-c", _DYING, save], env=os.environ | {"PYTHONPATH": str(ROOT)})
        until(lambda: not ranks(within=cluster))
        assert dying.returncode == -9 and CheckpointFolder(save).read()["step"] == 1 and holds() == [["files"]] * 2
        if terminated:
            cluster.terminate()
        run = dlnb.fit(model, iter(DATA * 3), optimizer=sgd(model), on=None if terminated else cluster, **options)
        assert terminated or until(lambda: holds() == [[]] * 2)
    assert_unbroken(run, model, 9)
    assert seen == [7, 8, 9] and len(list(tmp_path.glob("left-files*/.rescue-*/*.pt"))) == 2 * terminated
