"""The code offers the names in docs/interface.md, and no others."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import dlnb
from dlnb.profiler.evidence import Finding
from dlnb.tpu import report
from dlnb.workers.job import Job
from tests.support import kernel as kernels
from tests.support.plain import batches, fit, mlp

DOCS = Path(__file__).parents[1] / "docs"
ROWS = re.findall(r"^\| (.*?) \| (`.*) \|$", (DOCS / "interface.md").read_text("utf-8"), re.M)
LISTED = {re.sub(r"[\[`]|\]\(.*\)", "", owner): set(re.findall(r"`(\w+)`", names)) for owner, names in ROWS}


def offered(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_packages():
    packages = [name for name in LISTED if name.startswith("dlnb")]
    assert len(packages) == 8
    for name in packages:
        assert offered(eval(name)) == LISTED[name], name
        assert all(hasattr(eval(name), each) for each in LISTED[name])


def test_the_results():
    profile = dlnb.profile(progress=False)
    with profile as rec:
        run = fit(mlp(), batches())
    with dlnb.workers.local() as cluster:
        results = {
            "A run": run,
            "A plan": run.plan,
            "A distribution": dlnb.kernels.distribution([0, 1], progress=False),
            "A recording": rec,
            "A recording's finding": Finding("", "", ""),
            "A comparison": dlnb.profiler.compare(rec, rec),
            "A report": report.Report("mine", "v5e-8", 8, 8, 1),
            "A report's finding": report.Finding("", None, "", ""),
            "A cluster": cluster,
            "A job": Job([], 1),
        }
    assert {name: offered(each) for name, each in results.items()} == {name: LISTED[name] for name in results}
    assert offered(profile) == set()


def test_the_magics_the_commands_and_a_converted_model(tmp_path):
    magics = "{name for kind in get_ipython().magics_manager.magics.values() for name in kind}"
    with kernels.start(tmp_path, env=os.environ | {"KERAS_BACKEND": "jax"}) as kernel:
        added = kernel.run(f"before = {magics}\n%load_ext dlnb\n{magics} - before").text
        converted = kernel.run("from dlnb.tpu.converted import Converted\n{n for n in dir(Converted) if n[0] != '_'}")
    assert ast.literal_eval(added) == LISTED["The magics"]
    assert ast.literal_eval(converted.text) == LISTED["A converted model"]
    usage = subprocess.check_output([sys.executable, "-m", "dlnb", "--help"], text=True)
    assert set(re.findall(r"^    (\w+)", usage, re.M)) == LISTED["The dlnb command"]
