"""Keras has one backend in a process, so the cases in these folders run in a process for each."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dlnb.tpu.compiler import client
from dlnb.tpu.keras_step import accept_model

HERE = Path(__file__).parent


def test_libtpu_is_there_to_be_tested():
    """The cases' own skips would go unseen, in their processes."""
    if lack := client.why_unavailable():
        pytest.skip(f"NO TPU VERDICT IS TESTED. {lack}")
    assert importlib.metadata.version("libtpu")


@pytest.mark.alone
def test_the_cases_pass_on_both_backends(tmp_path):
    """Side by side, since most of their time is one thread's tracing. To run some: KERAS_BACKEND=jax pytest FILE."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *sorted(HERE.rglob("cases_*.py"))]
    runs = {}
    for backend in ("jax", "tensorflow"):
        with (tmp_path / backend).open("w") as log:
            words = [*command, "--basetemp", tmp_path / f"{backend}-files"]
            runs[backend] = subprocess.Popen(words, env=os.environ | {"KERAS_BACKEND": backend}, stdout=log, stderr=log)
    failed = [backend for backend, run in runs.items() if run.wait()]
    assert not failed, "\n".join((tmp_path / backend).read_text()[-12_000:] for backend in failed)


def test_an_old_keras_is_refused_before_it_is_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "keras", raising=False)
    monkeypatch.setattr(accept_model.packages, "version", lambda _: "3.13.2")
    with pytest.raises(ImportError, match="3.13.2 is installed. Run: pip install 'keras>=3.16', and restart"):
        accept_model.require()
    assert "keras" not in sys.modules
