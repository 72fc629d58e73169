"""Every browser test uses dlnb as installed from its wheel.

When a view ends, its result appears a moment before its widget goes. So expect a status as a list, as in
`to_have_text(["finished"])`: that waits for one match, where a plain string fails at once on two.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import installs, lab

expect.set_options(timeout=60_000)
LONGER_TIMEOUTS = "{ const real = AbortSignal.timeout.bind(AbortSignal); AbortSignal.timeout = ms => real(30 * ms) }"


@pytest.fixture(scope="package")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Chromium is not installed. On Debian: apt-get install chromium")
    with lab.chromium(path) as browser:
        yield browser


@pytest.fixture(scope="package")
def python(release, tmp_path_factory):
    return installs.install(next(release[1].glob("*.whl")), tmp_path_factory.mktemp("installed"))


@pytest.fixture(scope="package")
def shared_lab(python, tmp_path_factory):
    """Under a base URL, as on JupyterHub."""
    with lab.server(tmp_path_factory.mktemp("lab"), python, base="/user/ada") as server:
        yield server


@pytest.fixture
def server(python, tmp_path, request):
    # Kernels find a fake cloud or driver through their server's environment.
    if {"cloud", "driver"} & set(request.fixturenames):
        with lab.server(tmp_path, python) as own:
            yield own
    else:
        shared = request.getfixturevalue("shared_lab")
        yield shared
        shared.end_kernels()


@pytest.fixture
def page(browser):
    with contextlib.closing(browser.new_context(viewport={"width": 1100, "height": 1600})) as context:
        # anywidget gives a widget two seconds to load, and then never draws it. A loaded machine can need longer.
        context.add_init_script(LONGER_TIMEOUTS)
        yield context.new_page()


@pytest.fixture
def open_notebook(server, page):
    path = Path(tempfile.mkdtemp(dir=server.folder), "test.ipynb")
    return lambda *cells: lab.Notebook(page, server, path, cells)
