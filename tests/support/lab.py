"""A real JupyterLab on loopback, and a notebook in it that Chromium drives."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import nbformat

ROOT = Path(__file__).parents[2]
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_LAB_FLAGS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--expose-app-in-browser",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


@dataclass
class Server:
    home: Path
    url: str
    token: str
    program: str

    @property
    def folder(self):
        return self.home / "notebooks"

    def ask(self, method, route, body=None):
        headers, content = {"Authorization": f"token {self.token}"}, body and json.dumps(body).encode()
        request = Request(f"{self.url}/{route}", content, headers, method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
            return json.loads(reply.read() or "null")

    def end_kernels(self):
        for session in self.ask("GET", "api/sessions"):
            self.ask("DELETE", f"api/sessions/{session['id']}")


@contextlib.contextmanager
def server(home: Path, python=sys.executable, base="", program="jupyterlab"):
    """Serves `home`/notebooks, with none of the user's settings. The other `program` is "notebook"."""
    (home / "notebooks").mkdir(parents=True, exist_ok=True)
    token = secrets.token_hex(16)
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    env = os.environ | {name: str(home / name.lower()) for name in names} | {"JUPYTER_TOKEN": token}
    settings = home / "jupyter_config_dir/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')  # Or a dialog asks.
    with (home / "lab.log").open("w") as log:
        command = [python, "-m", program, *_LAB_FLAGS, f"--ServerApp.base_url={base}/"]
        process = subprocess.Popen(command, cwd=home / "notebooks", env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        runtime = home / "jupyter_runtime_dir"
        # Lab logs its address before it writes these files, of which the page comes last.
        while not (any(runtime.glob("jpserver-*-open.html")) and "?token=" in (home / "lab.log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, (home / "lab.log").read_text()
            time.sleep(0.1)
        (info,) = runtime.glob("jpserver-*.json")
        yield Server(home, f"http://127.0.0.1:{json.loads(info.read_text())['port']}{base}", token, program)
    finally:
        process.terminate()  # Lab ends its kernels.
        process.wait(60)


@contextlib.contextmanager
def chromium(path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


class Notebook:
    def __init__(self, page, server, path: Path, cells):
        """`path` is in a folder of its own, just below the server's."""
        self.page, self.path = page, path
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error))
        page.set_default_timeout(90_000)
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        content = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel)
        path.parent.mkdir(exist_ok=True)
        nbformat.write(content, path)
        route = "notebooks" if server.program == "notebook" else f"lab/workspaces/{path.parent.name}/tree"
        page.goto(f"{server.url}/{route}/{path.parent.name}/{path.name}?token={server.token}")
        self.wait_until_idle()

    def cell(self, index):
        return self.page.locator(".jp-NotebookPanel .jp-CodeCell").nth(index)

    def command(self, name, **args):
        """Starts one of Lab's commands, and doesn't wait for it."""
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, args])

    def start(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:run-cell")

    def run(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.page.evaluate("async () => { await jupyterapp.commands.execute('notebook:run-cell') }")

    def wait_until_idle(self):
        status = "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus"
        self.page.wait_for_function(f"{status} === 'idle'")

    def session(self, method):
        self.page.evaluate(f"async () => {{ await jupyterapp.shell.currentWidget.sessionContext.{method}() }}")

    def save(self):
        self.page.evaluate("async () => { await jupyterapp.shell.currentWidget.context.save() }")

    def reload(self):
        """Doesn't wait for a busy kernel."""
        self.page.reload()
        self.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel")

    def save_and_reload(self):
        self.save()
        self.reload()
        self.wait_until_idle()
