"""`dlnb doctor --gpu`, on the CPU. Faults are planted in its child processes through `sitecustomize`."""

import os
import re
import subprocess
import sys

import pytest
import torch

from dlnb.app.self_test import runner

pytestmark = pytest.mark.slow

FAULTS = {
    "recomputation": """
import dlnb.pipeline.api as api
plain = api.fit
def fit(model, data, **options):
    run = plain(model, data, **options)
    next(model.parameters()).data += 1e-4 * (options.get("recompute") == "always")
    return run
api.fit = fit""",
    "counting": "import dlnb, torch\ndlnb.bincount = lambda *args: torch.bincount(*args) + 1",
    "peak": "import dlnb\nplain = dlnb.fit\ndlnb.fit = lambda *args, memory=None, **more: plain(*args, **more)",
    "lstm": "import os\nos.abort()",
}


@pytest.mark.alone
def test_every_case_passes_and_the_table_says_where_they_ran(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "dlnb", "doctor", "--gpu"], capture_output=True, text=True, cwd=tmp_path
    )
    results = dict(re.findall(r"^\| (.*?) \| (passed|FAILED|skipped) \|", done.stdout, re.M))
    assert list(results) == list(runner.CASES.values()), done.stdout + done.stderr
    assert done.returncode == ("FAILED" in results.values()) and not list(tmp_path.iterdir())
    del results["A step's time"]  # A busy machine could fail it.
    assert "FAILED" not in results.values(), done.stdout
    assert ("every case ran on the CPU" in done.stdout) != torch.cuda.is_available()


def planted(case, code, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.setattr(runner, "CASES", {case: runner.CASES[case]})
    return runner.Results(print)


@pytest.mark.parametrize("case", FAULTS)
def test_a_planted_fault_fails_its_case(case, tmp_path, monkeypatch):
    results = planted(case, FAULTS[case], tmp_path, monkeypatch)
    words = {"recomputation": "differ by", "counting": "not torch's", "peak": "of 400 MB", "lstm": "status -6"}[case]
    assert not results.passed and words in results.rows[-1].detail and "cases FAILED" in repr(results)


@pytest.mark.parametrize(
    ("case", "change", "words"),
    [
        ("half_precision", "del options['precision']", "did not run in"),
        ("lstm", "options['lr'] *= 2", "differ by"),
        ("recomputation", "[setattr(each, 'p', 0) for each in model.modules() if hasattr(each, 'p')]", "no effect"),
    ],
)
def test_a_fit_that_is_always_wrong_in_the_same_way_fails(case, change, words, tmp_path, monkeypatch):
    code = f"def fit(model, data, **options):\n    {change}\n    return plain(model, data, **options)"
    results = planted(case, f"import dlnb\nplain = dlnb.fit\n{code}\ndlnb.fit = fit", tmp_path, monkeypatch)
    assert not results.passed and words in results.rows[0].detail


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can't use a GPU")
def test_a_gpu_that_torch_cannot_use_fails(driver, monkeypatch):
    driver("two")
    monkeypatch.setattr(runner, "CASES", {})
    results = runner.Results(print)
    assert not results.passed and "can't use the NVIDIA" in results.rows[0].detail


def test_a_case_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "LIMIT", 0.5)
    results = planted("lstm", "import time\ntime.sleep(600)", tmp_path, monkeypatch)
    assert results.rows[-1][1:] == ("FAILED", "It did not end within 500 ms.")
