"""Puts the widget, the Lab extension and the example notebooks into wheels. Without Node the build goes on."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

WIDGET, PLUGIN = Path("dlnb/ui/static"), Path("labextension/dist")
# In order: npm's scripts, what they make, and what is lost without it.
_STEPS = [
    (["build:widget"], WIDGET, "Progress will be plain, and JupyterLab will have no extension."),
    (["build:lib", "build:plugin"], PLUGIN, "JupyterLab will have no extension."),
]


class FrontEnd(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if version == "editable":  # In a checkout, `make` builds and links them.
            return
        if not ((root / "PKG-INFO").exists() and (root / WIDGET).exists()):  # An sdist has them built.
            self._build(root)
        if self.target_name != "wheel":
            return
        for notebook in (root / "notebooks").glob("*.ipynb"):
            build_data["force_include"][str(notebook)] = f"dlnb/app/server/notebooks/{notebook.name}"
        if (root / PLUGIN / "package.json").exists():
            build_data["shared_data"][str(PLUGIN)] = "share/jupyter/labextensions/dlnb"

    def _build(self, root: Path) -> None:
        npm, loss = shutil.which("npm"), _STEPS[0][2]
        if npm is None:
            self.app.display_warning(f"dlnb: npm was not found. {loss}")
            return
        # In a copy, so that the checkout's own node_modules keeps its development tools.
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "labextension")
            shutil.copytree(root / "labextension", source, ignore=shutil.ignore_patterns("node_modules", "dist"))
            try:
                subprocess.run([npm, "ci", "--omit=dev"], cwd=source, check=True)
                for scripts, made, loss in _STEPS:  # noqa: B007
                    for script in scripts:
                        subprocess.run([npm, "run", script], cwd=source, check=True)
                    shutil.rmtree(root / made, ignore_errors=True)  # Names have hashes, so old files would pile up.
                    shutil.copytree(Path(scratch, made), root / made)
            except subprocess.CalledProcessError as error:
                self.app.display_warning(f"dlnb: {error} Node must be 20.19 or newer. {loss}")
