"""The code offers the names in docs/interface.md, and no others."""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dlnb
from dlnb.kernels.labels.count_labels import distribution
from dlnb.kernels.magic import BINCOUNT
from dlnb.pipeline.magic import GPIPE, GPIPE_CELL
from dlnb.pipeline.training.run import Run
from dlnb.profiler.findings.evidence import Finding
from dlnb.profiler.magic import DPERF
from dlnb.profiler.recording import Recording
from dlnb.profiler.store.trial import Trial
from dlnb.tpu import report
from dlnb.tpu.magic import TPU
from dlnb.workers.cluster import Cluster
from dlnb.workers.jobs.job import Job
from dlnb.workers.magic import EC2, REMOTE
from tests.support import kernel as kernels
from tests.support.plain import batches, fit, mlp

_, NAMES, ARGUMENTS, FLAGS = (Path(__file__).parents[1] / "docs/interface.md").read_text("utf-8").split("\n## ")
ROWS = re.findall(r"^\| (.*?) \| (`.*) \|$", NAMES, re.M)
LISTED = {re.sub(r"[\[`]|\]\(.*\)", "", owner): set(re.findall(r"`(\w+)`", names)) for owner, names in ROWS}
TAKEN = {name: re.findall(r"\w+", rest) for name, rest in re.findall(r"^\| `(.*?)\(\)` \|(.*)", ARGUMENTS, re.M)}


def offered(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_packages():
    packages = [name for name in LISTED if name.startswith("dlnb")]
    assert len(packages) == 7
    for name in packages:
        assert offered(eval(name)) == LISTED[name], name
        assert all(hasattr(eval(name), each) for each in LISTED[name])


def test_the_arguments():
    owners = {"": dlnb, "profiler.": dlnb.profiler, "tpu.": dlnb.tpu, "workers.": dlnb.workers}
    owners |= {"run.": Run, "recording.": Recording, "cluster.": Cluster, "job.": Job}
    functions = {prefix + name: getattr(owner, name) for prefix, owner in owners.items() for name in offered(owner)}
    found = {
        name: [each for each in inspect.signature(function).parameters if each != "self"]
        for name, function in functions.items()
        if inspect.isfunction(function) and name != "plan"
    }
    assert {name: arguments for name, arguments in found.items() if arguments} == TAKEN


def test_the_flags():
    found = {}
    rows = {name: rest.split("|") for name, rest in re.findall(r"^\| `(%+\w+)` \|(.*)\|$", FLAGS, re.M)}
    for name, magic in zip(rows, (GPIPE, GPIPE_CELL, DPERF, BINCOUNT, TPU, EC2, REMOTE), strict=True):
        assert name.lstrip("%") == magic.name
        keywords = {each for function in re.findall(r"`(.*?)`", rows[name][0]) for each in TAKEN[function]}
        found[name] = [flag.name for flag in magic.flags if flag.keyword not in keywords]
    assert found == {name: re.findall(r"`(.*?)`", own) for name, (_, own) in rows.items()}


def test_the_results():
    profile = dlnb.profile(progress=False)
    with profile as rec:
        run = fit(mlp(), batches())
    with dlnb.workers.local() as cluster:
        results = {
            "A run": run,
            "A comparison of runs": dlnb.compare(run),
            "A plan": run.plan,
            "The result of %bincount": distribution([0, 1], progress=False),
            "A recording": rec,
            "A recording's finding": Finding("", "", ""),
            "A recording's trial": Trial(""),
            "A comparison of recordings": dlnb.profiler.compare(rec, rec),
            "A report": report.Report("mine", "v5e-8", 8, 8, 1),
            "A report's finding": report.Finding("", None, "", ""),
            "A cluster": cluster,
            "A job": Job([], None, 1),
        }
    assert {name: offered(each) for name, each in results.items()} == {name: LISTED[name] for name in results}
    assert offered(profile) == set()


@pytest.mark.slow
def test_the_magics_the_commands_and_a_converted_model(tmp_path):
    magics = "{name for kind in get_ipython().magics_manager.magics.values() for name in kind}"
    with kernels.start(tmp_path, env=os.environ | {"KERAS_BACKEND": "jax"}) as kernel:
        added = kernel.run(f"before = {magics}\n%load_ext dlnb\n{magics} - before").text
        converted = kernel.run(
            "from dlnb.tpu.training.converted_model import Converted\n{n for n in dir(Converted) if n[0] != '_'}"
        )
    assert ast.literal_eval(added) == LISTED["The magics"]
    assert ast.literal_eval(converted.text) == LISTED["A converted model"]
    usage = subprocess.check_output([sys.executable, "-m", "dlnb", "--help"], text=True)
    assert set(re.findall(r"^    (\w+)", usage, re.M)) == LISTED["The dlnb command"]
