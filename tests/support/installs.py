"""dlnb as a user gets it: built from a clone, and installed into an environment of its own."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import filelock

ROOT = Path(__file__).parents[2]


def release(folder):
    """A clone of the working tree, with nothing built, and a folder with its sdist and wheel. Made once for all."""
    clone, dist = folder / "clone", folder / "dist"
    with filelock.FileLock(folder / "release.lock"):
        if not any(dist.glob("*.whl")):
            git = ["git", "--git-dir", clone / ".git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
            subprocess.run(["git", "init", "--quiet", clone], check=True)
            subprocess.run([*git, "--work-tree", ROOT, "add", "--all"], cwd=ROOT, check=True)
            commit = ["commit", "--quiet", "--allow-empty", "--no-verify", "--no-gpg-sign", "-m", "Copy"]
            subprocess.run([*git, *commit], cwd=clone, check=True)
            subprocess.run([*git, "checkout", "--quiet", "."], cwd=clone, check=True)
            subprocess.run([sys.executable, "-m", "build", "--outdir", dist, clone], check=True)
    return clone, dist


def install(source, folder, path=None):
    """Returns its Python. It borrows this one's other packages and Lab extensions, which spares a download of torch."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", "--no-cache-dir"]
    subprocess.run([*pip, source], cwd=folder, env={**os.environ, "PATH": path or os.environ["PATH"]}, check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    theirs, ours = Path(sys.prefix, "share/jupyter"), folder / "share/jupyter"
    (ours / "labextensions").mkdir(parents=True, exist_ok=True)
    for borrowed in [theirs / "lab", *(theirs / "labextensions").glob("*")]:
        if borrowed.name != "dlnb":
            (ours / borrowed.relative_to(theirs)).symlink_to(borrowed)
    return python
