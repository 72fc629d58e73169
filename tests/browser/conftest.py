import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import lab

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Chromium is not installed. On Debian: apt-get install chromium")
    with lab.chromium(path) as browser:
        yield browser


@pytest.fixture(scope="package")
def shared_lab(tmp_path_factory):
    with lab.server(home := tmp_path_factory.mktemp("lab")) as address:
        yield home, address


@pytest.fixture
def open_notebook(browser, tmp_path, request):
    with contextlib.ExitStack() as stack:
        if "cloud" in request.fixturenames:  # Kernels find it through their server's environment.
            home, address = tmp_path, stack.enter_context(lab.server(tmp_path))
        else:
            home, address = request.getfixturevalue("shared_lab")
            stack.callback(lab.end_kernels, address)
        context = stack.enter_context(browser.new_context(viewport={"width": 1100, "height": 1600}))
        path = Path(tempfile.mkdtemp(dir=home / "notebooks"), "test.ipynb")
        yield lambda *cells: lab.Notebook(context.new_page(), address, path, cells)
