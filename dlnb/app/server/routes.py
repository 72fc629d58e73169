"""The HTTP routes. Each needs Jupyter's login and its authorizer's consent, and Tornado checks each POST for XSRF."""

import asyncio
import atexit
import contextlib
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import psutil
from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from dlnb.app.server import examples, workers
from dlnb.app.server.usage import Usage
from dlnb.core import run_registry

T = TypeVar("T")


def add_to(server: Any) -> None:
    runs = run_registry.RunRegistry(Path(tempfile.mkdtemp(prefix="dlnb-roster-", dir=server.runtime_dir)))
    atexit.register(shutil.rmtree, runs.folder, ignore_errors=True)
    os.environ[run_registry.FOLDER] = str(runs.folder)
    shared = {"runs": runs, "usage": Usage(), "bills": workers.Bills()}
    routes = {
        r"kernels/([\w-]+)": _Kernel,
        r"kernels/([\w-]+)/outputs": _Outputs,
        r"runs/(\w+)/stop": _Stop,
        r"clusters": _Clusters,
        r"clusters/([\w-]+)/terminate": _Terminate,
        r"examples": _Examples,
        r"examples/(\w+)": _Copy,
    }
    base = url_path_join(server.base_url, "dlnb")
    server.web_app.add_handlers(".*$", [(f"{base}/{route}", handler, shared) for route, handler in routes.items()])


async def _in_daemon_thread(function: Callable[..., T], *args: Any) -> T:
    """AWS or a GPU driver may hang. The server would wait for a pool's thread at exit, but not for this one."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=work, name="dlnb-route", daemon=True).start()
    return await asyncio.wrap_future(future)


class _Route(APIHandler):
    auth_resource = "kernels"
    _track_activity = False  # Or an open tab would keep JupyterHub from culling an idle server.

    def initialize(self, runs: run_registry.RunRegistry, usage: Usage, bills: workers.Bills) -> None:
        self.runs, self.usage, self.bills = runs, usage, bills

    def reply(self, **body: Any) -> None:
        self.finish(json.dumps(body))

    def field(self, name: str, default: T) -> T:
        body = self.get_json_body() or {}
        value = body.get(name, default) if isinstance(body, dict) else None
        if not isinstance(value, type(default)):
            raise web.HTTPError(400, f"{name} must be a {type(default).__name__}.")
        return value

    def entries(self) -> list[run_registry.Entry]:
        """The listed runs. Those that a killed kernel left behind are removed."""
        found = self.runs.entries()
        for entry in [each for each in found if not psutil.pid_exists(each.pid)]:
            self.runs.remove(entry)
            found.remove(entry)
        return found

    def kernel_of(self, entry: run_registry.Entry) -> str | None:
        kernels = self.kernel_manager
        files = {Path(kernels.get_kernel(each).connection_file).name: each for each in kernels.list_kernel_ids()}
        return files.get(entry.kernel)


class _Kernel(_Route):
    @web.authenticated
    @authorized
    async def get(self, kernel: str) -> None:
        """Each request takes one sample, so none is taken while nobody looks."""
        manager = self.kernel_manager.get_kernel(kernel)
        runs = [asdict(entry) for entry in self.entries() if self.kernel_of(entry) == kernel]
        pid = getattr(manager.provisioner, "pid", None)
        sample = await _in_daemon_thread(self.usage.sample, pid)
        self.reply(runs=runs, busy=getattr(manager, "execution_state", "") == "busy", **sample)


class _Outputs(_Route):
    @web.authenticated
    @authorized(action="execute")  # The same right as for the kernel's channel, which carries the same data.
    async def get(self, kernel: str) -> None:
        name = Path(self.kernel_manager.get_kernel(kernel).connection_file).name
        self.reply(outputs=await _in_daemon_thread(self.runs.outputs, name, psutil.pid_exists))


class _Stop(_Route):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, run: str) -> None:
        entry = next((each for each in self.entries() if each.id == run and not each.ended), None)
        if entry is None:
            job = "A job on a cluster may still be training: dlnb.last_run(cluster).stop() stops it."
            raise web.HTTPError(410, f"That run is no longer in its kernel. {job}")
        if entry.stop == "ask":
            self.runs.ask_to_stop(entry)
        elif entry.stop and (kernel := self.kernel_of(entry)):
            await ensure_async(self.kernel_manager.interrupt_kernel(kernel))  # type: ignore[func-returns-value]
        else:
            raise web.HTTPError(409, "That run can't be stopped from here. Interrupt its kernel.")
        self.reply()


class _Clusters(_Route):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        age = 60.0
        with contextlib.suppress(ValueError):
            age = float(self.get_argument("age", "60"))
        self.reply(clusters=[asdict(bill) for bill in await _in_daemon_thread(self.bills.current, age)])


class _Terminate(_Route):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, cluster: str) -> None:
        fetch = self.field("fetch", True)
        bill = next((each for each in await _in_daemon_thread(self.bills.current, 60) if each.id == cluster), None)
        if bill is None:
            raise web.HTTPError(404, "That cluster has ended.")
        outcome = await _in_daemon_thread(workers.terminate, bill, fetch)
        self.bills.forget()
        self.reply(**outcome._asdict())


class _Examples(_Route):
    auth_resource = "contents"

    @web.authenticated
    @authorized
    def get(self) -> None:
        self.reply(examples=[{"name": name, "label": label} for name, label in examples.LABELS.items()])


class _Copy(_Route):
    auth_resource = "contents"

    @web.authenticated
    @authorized
    async def post(self, example: str) -> None:
        if example not in examples.LABELS:
            raise web.HTTPError(404, "There is no such example.")
        contents, folder = self.contents_manager, self.field("folder", "").strip("/")
        if not await ensure_async(contents.dir_exists(folder)):
            raise web.HTTPError(404, "There is no such folder.")
        name = await ensure_async(contents.increment_filename(f"{example}.ipynb", folder, "-"))
        model = {"type": "notebook", "content": examples.read(example)}
        self.reply(path=(await ensure_async(contents.save(model, f"{folder}/{name}")))["path"])
