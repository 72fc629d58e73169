"""Jobs and results that an older dlnb left on a worker."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import dlnb
from dlnb.core.files import write_private
from dlnb.core.home import PACKAGE
from dlnb.workers.protocol import pickling
from tests.support.waiting import until

pytestmark = pytest.mark.slow

OLDER_KERNEL = """
import pathlib, time, dlnb
from dlnb.workers import moved
def wait_for(gate):
    while not gate.exists():
        time.sleep(0.02)
cluster = dlnb.workers.local(name="upgraded")
cluster.submit(wait_for, pathlib.Path("go").absolute())
cluster.submit(moved.answer)
print(cluster._record.places[0].folder)
"""


def remove_key(path, key):
    content = json.loads(path.read_text())
    del content[key]
    write_private(path, json.dumps(content).encode())  # The worker may read the file at any moment.


@pytest.mark.parametrize("records_its_code", [True, False])
def test_a_queued_job_runs_with_the_dlnb_that_submitted_it(here, records_its_code):
    shutil.copytree(PACKAGE, here / "older/dlnb", ignore=shutil.ignore_patterns("__pycache__"))
    (here / "older/dlnb/workers/moved.py").write_text("def answer():\n    return 'older'\n")
    env = os.environ | {"PYTHONPATH": str(here / "older")}
    folder = Path(subprocess.check_output([sys.executable, "-c", OLDER_KERNEL], env=env, text=True).strip())
    until(lambda: json.loads((folder / "jobs/1/state.json").read_text())["attempt"])
    if not records_its_code:  # As with dlnb 0.1.0.
        remove_key(folder / "jobs/2/job.json", "code")
        remove_key(folder / "worker.json", "recording_code")

    with dlnb.workers.attach("upgraded") as cluster:
        running, queued = cluster.jobs()
        newer = cluster.submit(lambda: (dlnb.__file__, psutil.Process().parents()[1].environ()["PYTHONPATH"]))
        (here / "go").touch()
        assert running.wait() == [None] and queued.wait() == ["older"]
        ((jobs_dlnb, agents_path),) = newer.wait()
        code = cluster._record.places[0].code
        assert jobs_dlnb.startswith(code) and agents_path.startswith(code)


def test_a_return_value_of_the_first_release_loads():
    view, plan, recording = pickling.load(Path(__file__).parents[2] / "samples/returned-v1.pkl")
    assert view.tolist() == [0, 1]
    assert (plan.stages, plan.chunks, plan.ranks) == (2, 1, ()) and "2 stages" in repr(plan)
    assert "2 steps" in repr(recording)
