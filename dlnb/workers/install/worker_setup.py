"""Sets up a worker: sends this copy of dlnb, has the worker find or build its Python, and sends its settings."""

import hashlib
import io
import json
import os
import sys
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any

from dlnb.core.errors import BadType, BadValue, Failed
from dlnb.core.events import Noted
from dlnb.core.home import state_folder
from dlnb.workers.install import requirements
from dlnb.workers.protocol import file_stream
from dlnb.workers.protocol.events import Emit, Logged, Stage, ignore
from dlnb.workers.protocol.hide_secrets import SecretMask, without_logins
from dlnb.workers.state.cluster_record import ClusterRecord
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker

MINOR = f"{sys.version_info.major}.{sys.version_info.minor}"
_CUDA_EXTRAS = {"tensorflow": "and-cuda", "jax": "cuda12"}
_BOOTSTRAP_MODULES = ("protocol.wire", "agent.limits", "agent.environments", "agent.bootstrap")
_LOADER = """
import sys, types
if sys.version_info < (3, 8):
    sys.exit("Its python3 is older than 3.8. Install a newer one, and put it first in PATH there")
for name, source in {modules}:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""


@dataclass(frozen=True)
class WorkerSetup:
    pins: dict[str, str]
    requirements: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, listed: Any, env: Any) -> "WorkerSetup":
        return cls(*requirements.resolve(requirements.read(listed), requirements.of_notebook()), _checked(env))


def _checked(env: Any) -> dict[str, str]:
    """Validates `env`. No error message quotes a value, which may be a secret."""
    if env is not None and not isinstance(env, Mapping):
        raise BadType(f"`env` is a dict such as {{'HF_TOKEN': token}}; got a {type(env).__name__}.")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name.isidentifier():
            raise BadValue("`env` has a key that can't name a variable. Use letters, digits and underscores.")
        if not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
            raise BadType(f"`env` has a {type(value).__name__} for {name}. Give it a string.")
    return {name: str(value) for name, value in (env or {}).items()}


def is_current(worker: Worker) -> bool:
    return Path(worker.place.code).name == _digest()


def renew(workers: Sequence[Worker], emit: Emit) -> None:
    """Sends this version of dlnb to the workers that have another."""
    running = [worker for worker in workers if not worker.is_off]
    if not all(map(is_current, running)):
        emit(Stage("Sending this version of dlnb"))
        workers[0].record.refresh()
        Parallel(running).each(lambda worker: set_up(worker, None, ignore))
        workers[0].record.save()


def set_up(worker: Worker, setup: WorkerSetup | None, emit: Emit) -> None:
    """With `setup=None` only dlnb's code is updated, as when a newer dlnb attaches."""
    record, place, mask = worker.record, worker.place, SecretMask(setup.env if setup else {})
    try:
        found = _bootstrap(worker, setup, lambda text: emit(Logged(worker.index, without_logins(mask(text)))))
    except Failed as error:
        raise Failed(without_logins(mask(str(error)))) from None
    if (found["python"], found["code"]) != (place.python, place.code):
        worker.close_connections()
    place.folder, place.python, place.code = found["folder"], found["python"], found["code"]
    settings = {name: found[name] for name in ("python", "code", "pip")} | _settings(record, worker.index, setup)
    limits = {"idle": record.cloud.idle, "deadline": record.cloud.deadline} if record.cloud else {}
    has = worker.ask("configure", settings=settings, env=(setup and setup.env) or None, limits=limits)
    place.address, place.cpus, place.memory, place.gpus = has["address"], has["cpus"], has["memory"], has["gpus"]
    if has["problem"]:
        fix = "Choose an image with a newer driver, or another torch in `requirements`."
        emit(Noted(f"{worker.title} has a GPU that torch can't use: {has['problem']} {fix}", warning=True))
    if setup and has["gpus"] and record.cloud and worker.index == 0:
        for name, extra in _CUDA_EXTRAS.items():
            if name in setup.pins and not any(line.startswith(f"{name}[") for line in setup.requirements):
                emit(Noted(f'{name} uses the GPU only with "{name}[{extra}]" in `requirements`.', warning=True))


def _bootstrap(worker: Worker, setup: WorkerSetup | None, say: Any) -> dict[str, str]:
    record, local = worker.record, worker.record.provider == "local"
    known = [sys.executable, "/opt/pytorch/bin/python"]  # For a shared disk, and for AWS's images.
    request = {
        "root": str(state_folder()) if local else None,
        "worker": f"{record.id}-{worker.index}",
        "guarded": bool(record.cloud),
        "packages": {"dlnb": _digest(), "pip": f"pip-{metadata.version('pip')}"},
        "env": setup.env if setup else {},
        "python": None if setup else worker.place.python,
        "environment": setup and [MINOR, setup.pins, setup.requirements, known],
    }
    names = [f"dlnb.workers.{each}" for each in _BOOTSTRAP_MODULES]
    modules = [(name, _files("dlnb")[name.replace(".", "/") + ".py"].decode()) for name in names]
    reader = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"
    program = json.dumps(_LOADER.format(modules=ascii(modules))).encode() + b"\n"
    with closing(worker.start([sys.executable if local else "python3", "-I", "-c", reader], program)) as link:
        link.send(request)
        while "done" not in (message := link.receive()[0]):
            if "need" in message:
                link.send({}, _archive(message["need"]))
            else:
                say(message["say"])
        return dict(message["done"])


def _settings(record: ClusterRecord, index: int, setup: WorkerSetup | None) -> dict[str, Any]:
    cloud, local = record.cloud, record.provider == "local"
    asked = os.environ.get("DLNB_METADATA_URL", "http://169.254.169.254")
    return {
        "local": local,
        "guarded": bool(cloud),
        "minor": MINOR if setup else record.minor,
        "sharing": sum(place.host == record.places[index].host for place in record.places),
        "devices": _share_of_gpus(index, len(record.places)) if local else {},
        "metadata": asked if cloud and cloud.order.spot else None,
        "lead": min(300, cloud.max_time / 4) if cloud else 0,
    }


def _share_of_gpus(index: int, count: int) -> dict[str, str]:
    """Local workers divide this machine's GPUs. If there are too few, they share."""
    from dlnb.machine import gpus

    cards = gpus.Gpus().cards
    uuids = [card.uuid for key in gpus.visible(cards, os.environ, ()) for card in cards if card.key == key]
    if len(uuids) < 2 or count < 2:
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids[index::count] or [uuids[index % len(uuids)]])}


@cache
def _files(package: str) -> dict[str, bytes]:
    spec = util.find_spec(package)
    folder = Path(spec.origin if spec and spec.origin else package).parent
    entries = file_stream.list_entries(
        folder, package, lambda path: path.name == "__pycache__" or path.suffix == ".exe"
    )
    return {entry.name: entry.path.read_bytes() for entry in entries if entry.size is not None}


@cache
def _digest() -> str:
    digest = hashlib.sha256()
    for name, content in _files("dlnb").items():
        digest.update(f"{name} {len(content)} ".encode() + content)
    return f"dlnb-{digest.hexdigest()[:16]}"


def _archive(package: str) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in _files(package).items():
            archive.writestr(name, content)
    return buffer.getvalue()
