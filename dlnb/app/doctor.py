"""`dlnb doctor`: reports which features work here, and how to get the rest. It uses no framework and no network."""

import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

import dlnb
from dlnb.core import run_registry
from dlnb.core.errors import Error
from dlnb.core.home import state_folder
from dlnb.core.units import format_size, plural
from dlnb.machine import packages
from dlnb.machine.cores import usable_cores
from dlnb.machine.gpus import Gpus
from dlnb.machine.memory import memory_limit
from dlnb.tpu.compiler import client, local_tpu
from dlnb.tpu.compiler.install import INSTALL
from dlnb.tpu.keras_step import accept_model
from dlnb.ui import notebook
from dlnb.ui.drawing import markup
from dlnb.ui.live import surfaces
from dlnb.workers.transport import ssh_command

_REBUILD = "This install was made without Node. Install Node 20.19 or newer, and install dlnb again."


class Check(NamedTuple):
    passed: bool | None  # None for what could not be found out.
    name: str
    text: str


class Report:
    def __init__(self) -> None:
        system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
        self.machine = f"{system}, {plural(usable_cores(), 'core')}, {format_size(memory_limit())} of memory"
        self.checks = [*_training(), *_tpu(), *_workers(), *_notebook()]

    def __repr__(self) -> str:
        signs, width = {True: "yes", False: "no", None: "?"}, max(len(check.name) for check in self.checks)
        rows = (f"{signs[check.passed]:<4}{check.name:<{width}}  {check.text}" for check in self.checks)
        return "\n".join([f"dlnb {dlnb.__version__}: {self.machine}", *rows])

    def _repr_html_(self) -> str:
        top = markup.figures([("dlnb", dlnb.__version__)]) + markup.small(self.machine)
        return markup.result(top + "".join(markup.check(*check) for check in self.checks))


def _training() -> Iterator[Check]:
    torch, numba = packages.version("torch"), packages.version("numba")
    if not torch:
        yield Check(False, "%gpipe", "PyTorch is not installed. Run: pip install torch")
        return
    yield Check(True, "%gpipe", f"PyTorch {torch}.")
    gpus = Gpus()
    names = ", ".join(card.name + (f" ({format_size(card.memory)})" if card.memory else "") for card in gpus.cards)
    if not gpus.cards:
        yield Check(False, "GPU", f"None, since {gpus.absence}. Everything runs on the CPU. %ec2 can rent a GPU.")
    elif torch.endswith("+cpu"):
        yield Check(False, "GPU", f"{names}, but this PyTorch is a CPU build. Install one for CUDA.")
    else:
        yield Check(True, "GPU", f"{names}.")
    slow = "Numba is not installed, so large inputs are counted slowly. Run: pip install numba"
    yield Check(bool(numba), "%bincount", f"Numba {numba}." if numba else slow)
    folder = state_folder()
    try:
        tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())).close()
        yield Check(True, "%dperf", f"Recordings and cluster records are kept in {folder}.")
    except OSError as error:
        yield Check(False, "%dperf", f"{folder} can't be written ({error.strerror}). Set DLNB_HOME to another folder.")


def _tpu() -> Iterator[Check]:
    keras, backends = packages.version("keras"), [name for name in ("jax", "tensorflow") if find_spec(name)]
    if not keras or not backends or Version(keras).release < accept_model.OLDEST_KERAS:
        oldest = ".".join(map(str, accept_model.OLDEST_KERAS))
        yield Check(False, "%%tpu", f"It needs Keras {oldest} or newer, and JAX. {INSTALL}")
        return
    choose = "" if "tensorflow" in backends else " Set KERAS_BACKEND=jax before importing Keras."
    yield Check(True, "%%tpu", f"Keras {keras}, with {' or '.join(backends)}.{choose}")
    lack, tpu = client.why_unavailable(), local_tpu.find()
    yield Check(not lack, "TPU compiler", lack or "Models can be checked with no TPU.")
    absent = "None is attached. Converted models train on local devices."
    yield Check(bool(tpu), "TPU", f"{tpu.name or 'One'} is attached." if tpu else absent)


def _workers() -> Iterator[Check]:
    try:
        ssh_command.require()
        yield Check(True, "%%remote", "dlnb.workers.local(2) gives two workers on this machine.")
        ssh_command.require("ssh", "ssh-keygen")
    except Error as error:
        yield Check(False, "%ec2, %%remote" if sys.platform == "win32" else "%ec2", str(error))
        return
    from dlnb.workers.aws import account

    if os.environ.get("AWS_ACCESS_KEY_ID") or account.profiles():
        yield Check(True, "%ec2", "An AWS login is set up. %ec2 tries it, and shows the prices.")
    else:
        advice = "Run aws configure or aws sso login in a terminal, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        yield Check(None, "%ec2", f"No AWS profile or key is set, though a machine in AWS may have a role. {advice}")


def _notebook() -> Iterator[Check]:
    built = surfaces.has_widget()
    yield Check(built, "Live charts", "In a notebook with widgets." if built else _REBUILD)
    lab = packages.version("jupyterlab")
    if notebook.in_notebook() and run_registry.inherited():
        yield Check(built, "Lab extension", "This kernel's server has loaded it." if built else _REBUILD)
    elif notebook.in_notebook():
        fix = "Install dlnb where JupyterLab 4 or Notebook 7 is, and restart that. The magics work without it."
        yield Check(False, "Lab extension", f"This kernel's server has not loaded it. {fix}")
    elif not lab or Version(lab).major < 4:
        yield Check(False, "Lab extension", "It needs JupyterLab 4 or Notebook 7. Run: pip install -U jupyterlab")
    else:
        from jupyter_core.paths import jupyter_path

        there = any(Path(folder, "dlnb", "package.json").exists() for folder in jupyter_path("labextensions"))
        yield Check(there, "Lab extension", f"For JupyterLab {lab}." if there else _REBUILD)
    wanted = {"sklearn": "scikit-learn"} | {name: name for name in ("transformers", "keras", "jax", "tensorflow")}
    missing = " ".join(name for module, name in wanted.items() if not find_spec(module))
    advice = f"Some need more packages. Run: pip install {missing}" if missing else "Their packages are installed."
    yield Check(not missing, "Examples", advice)
