"""Where there is no browser. scripts/demo.py, which test_notebooks.py runs, goes through nbconvert's own executor."""

import re
import subprocess
import sys

import nbformat
import pytest

from tests.support import kernel as kernels

pytestmark = pytest.mark.slow

CELLS = [
    kernels.SETUP,
    "spread = %bincount data",
    "%%dperf\nrun = %gpipe model data --loss cross_entropy --stages 2 --chunks 2 --steps 20",
]
ENDINGS = ["bincount finished", "gpipe finished", "dperf finished"]


def test_terminal_ipython(tmp_path):
    script = f"for cell in {CELLS!r}:\n    get_ipython().run_cell(cell).raise_error()"
    command = [sys.executable, "-m", "IPython", "--no-banner", f"--ipython-dir={tmp_path}", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert re.findall(r"(\w+ finished):", done.stdout) == ENDINGS
    assert "<div" not in done.stdout and done.stderr == ""


@pytest.mark.parametrize(
    "command",
    [
        "nbconvert --execute --to notebook --output out.ipynb in.ipynb",
        "papermill --kernel python3 in.ipynb out.ipynb",
    ],
    ids=lambda command: command.split()[0],
)
def test_an_executed_notebook_holds_static_output_alone(tmp_path, monkeypatch, command):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS))), tmp_path / "in.ipynb")
    subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, check=True)
    notebook = nbformat.read(tmp_path / "out.ipynb", 4)
    outputs = [output.data for cell in notebook.cells for output in cell.outputs if output.data["text/plain"]]
    assert sorted(each["text/plain"].partition(":")[0] for each in outputs) == sorted(ENDINGS)
    assert all("image/png" in each and "dlnb-hint" not in each["text/html"] for each in outputs)
    assert len(str(notebook.metadata.get("widgets"))) < 5000
