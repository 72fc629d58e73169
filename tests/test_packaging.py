"""Installs of dlnb, each used from a real kernel outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

from tests.support import installs
from tests.support import kernel as kernels


def path_without_node(folder):
    folder.mkdir()
    for program in ("git", "sh", "uname"):
        (folder / program).symlink_to(shutil.which(program))
    return str(folder)


def train_with(source, folder, path=None):
    python = installs.install(source, folder / "env", path)
    with kernels.start(folder, python) as kernel:
        assert kernel.run(f"{kernels.SETUP}\nprint(dlnb.__file__)").text.startswith(str(folder / "env"))
        cell = kernel.run("run = %gpipe model data --loss cross_entropy --stages 2 --chunks 2")
    assert (cell.status, cell.text) == ("ok", "")
    assert "gpipe finished" in cell.displays[-1]["text/plain"] and "image/png" in cell.displays[-1]
    return cell


def has_the_front_end(folder):
    widget = any(folder.glob("lib/*/site-packages/dlnb/ui/static/widget.js"))
    return widget and any(folder.glob("share/jupyter/labextensions/dlnb/static/remoteEntry.*.js"))


def test_an_sdist_has_the_live_view_and_the_extension_and_needs_no_node(release, tmp_path):
    """The wheel is made from it, and the browser tests use that."""
    cell = train_with(next(release[1].glob("*.tar.gz")), tmp_path, path_without_node(tmp_path / "bin"))
    assert kernels.WIDGET in cell.displays[0] and cell.frames and has_the_front_end(tmp_path / "env")


def test_an_install_from_git_has_them_too(release, tmp_path):
    installs.install(f"git+{release[0].as_uri()}", tmp_path)
    assert has_the_front_end(tmp_path)


def test_an_install_from_git_without_node_has_plain_progress(release, tmp_path):
    cell = train_with(f"git+{release[0].as_uri()}", tmp_path, path_without_node(tmp_path / "bin"))
    assert "text/html" in cell.displays[0] and not cell.frames


def test_make_retries_an_install_that_failed(release, tmp_path):
    clone = shutil.copytree(release[0], tmp_path / "clone")
    offline = {**os.environ, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
    for _ in range(2):
        made = subprocess.run(["make", "demo", f"PYTHON={sys.executable}"], cwd=clone, env=offline, capture_output=True)
        assert made.returncode and b"pip install" in made.stdout


def test_installing_into_colab_upgrades_nothing(release, tmp_path):
    """pip resolves the wheel in an environment that has Colab's packages as metadata alone."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    lines = (installs.ROOT / "requirements/colab.txt").read_text().replace(".*", ".0").splitlines()
    for name, version in (line.split("==") for line in lines if "==" in line):
        (folder := packages / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin/python", "install", "--dry-run", "--quiet"]
    report = json.loads(subprocess.check_output([*pip, "--report", "-", next(release[1].glob("*.whl"))]))
    added = {each["metadata"]["name"] for each in report["install"]}
    assert added == {"dlnb", "boto3", "botocore", "jmespath", "s3transfer"}
