"""A real kernel, and what a front end would show of each cell."""

import contextlib
import re
import tempfile
from dataclasses import dataclass, field

import IPython
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

MODERN = IPython.version_info >= (8, 15)  # It shows an error's notes, too.
WIDGET = "application/vnd.jupyter.widget-view+json"
SETUP = """
%load_ext dlnb
import dlnb, time, torch
from torch import nn

class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.01)
        return x

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), Slow(), nn.Linear(8, 4))
data = [(torch.randn(8, 6), torch.randint(4, (8,))) for _ in range(5)]
"""


@dataclass
class Cell:
    status: str = ""
    text: str = ""  # Streams, results and tracebacks.
    displays: list = field(default_factory=list)  # Each bundle that was shown, updates included.
    waits: list = field(default_factory=list)
    copies: list = field(default_factory=list)  # The static copies that go with a widget.
    frames: list = field(default_factory=list)
    page: str = ""

    def take(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            self.text += content["text"]
        elif kind == "error":
            self.text += re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))
        elif kind == "execute_result":
            self.text += content["data"]["text/plain"]
        elif kind == "comm_msg" and content["data"]["method"] == "custom":
            self.frames.append(content["data"]["content"])
        if kind in ("display_data", "update_display_data", "execute_result"):
            data = content["data"]
            # How many of these there are depends on the clock.
            passing = WIDGET not in data and data["text/plain"].partition(":")[0] in ("Planning", "")
            is_copy = 'class="dlnb-copy ' in data.get("text/html", "")
            (self.copies if is_copy else self.waits if passing else self.displays).append(data)


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, watch=lambda cell: None, timeout=180):
        cell = Cell()
        reply = self.client.execute_interactive(
            code, output_hook=lambda message: (cell.take(message), watch(cell)), timeout=timeout
        )["content"]
        cell.status = reply["status"]
        cell.page = "".join(payload["data"]["text/plain"] for payload in reply.get("payload", []))
        return cell

    def listen(self, until):
        """What arrives while no cell runs."""
        cell = Cell()
        while not until(cell):
            cell.take(self.client.get_iopub_msg(timeout=60))
        return cell

    def complete(self, code):
        if not MODERN:  # Its Jedi adds guesses that can't be kept out.
            self.run("get_ipython().Completer.use_jedi = False")
        content = self.client.complete(code, reply=True, timeout=60)["content"]
        return [code[: content["cursor_start"]] + match for match in content["matches"]]


@contextlib.contextmanager
def start(folder, python=None, **launch):
    with tempfile.TemporaryDirectory() as sockets:
        specs = KernelSpecManager(kernel_dirs=[])
        manager = KernelManager(kernel_spec_manager=specs, transport="ipc", ip=f"{sockets}/kernel")
        manager.kernel_spec.env["IPYTHONDIR"] = f"{sockets}/ipython"
        if python:
            manager.kernel_spec.argv[0] = str(python)
        manager.start_kernel(cwd=folder, **launch)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(60)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
