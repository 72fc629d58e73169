"""What ranks on a cluster save when their notebook dies, and how a resume takes it up.

Each rank writes its own tensors on its worker. With every update, rank 0 is also told the trainer's state since the
last checkpoint, and writes that. Only that very checkpoint can be continued by these files.
They are results like any other, so `terminate` fetches them, and a resume takes them up without the cluster too.
"""

import hashlib
import itertools
import socket
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from dlnb.core import files
from dlnb.core.errors import Error
from dlnb.core.events import Noted
from dlnb.pipeline.checkpoints import migration
from dlnb.pipeline.checkpoints.save_load import MANIFEST, CheckpointFolder
from dlnb.pipeline.common.serialization import Encoder, decode
from dlnb.pipeline.distributed.protocol import pickling
from dlnb.workers.state import job_archive

if TYPE_CHECKING:
    from dlnb.pipeline.training.trainer import Trainer

_KIND, _VERSION = "dlnb rescue", 1


class Bookmark(NamedTuple):
    folder: str
    base: int  # Tells the checkpoint that it follows.
    step: int
    ranks: int  # How many write.
    steps: list[tuple[int, float, float]]  # New since the last bookmark.
    state: bytes | None  # For rank 0.


def folder_for(save: Path) -> str:
    return f".rescue-{hashlib.sha256(f'{socket.gethostname()}{save}'.encode()).hexdigest()[:16]}"


def base_of(save: Path) -> int:
    """The manifest names files that no other save has."""
    return zlib.crc32((save / MANIFEST).read_bytes())


class Bookmarks:
    """Makes one for each update, once there is a checkpoint."""

    def __init__(self, trainer: "Trainer", save: Path, ranks: int) -> None:
        self._trainer, self._save, self._folder, self._ranks = trainer, save, folder_for(save), ranks
        self._saved: object = None
        self._told = self._base = 0

    def __call__(self, engines: dict[str, Any]) -> Bookmark | None:
        trainer, history = self._trainer, self._trainer.history
        if not trainer.saved.step:
            return None
        if self._saved != trainer.saved:
            self._saved, self._told, self._base = trainer.saved, trainer.saved.step, base_of(self._save)
        new, self._told = slice(self._told, None), history.step
        steps = list(zip(history.epochs[new], history.losses[new], history.lrs[new], strict=True))
        since_save = itertools.takewhile(lambda step: step >= trainer.saved.step, reversed(history.validations))
        validations = {step: history.validations[step] for step in sorted(since_save)}
        state = pickling.pack(trainer.standing() | engines | {"validations": validations})
        return Bookmark(self._folder, self._base, history.step, self._ranks, steps, state)


class Will:
    """A rank's."""

    def __init__(self, files: Path) -> None:
        self._files, self._steps = files, list[tuple[int, float, float]]()
        self._mark: Bookmark | None = None

    def after(self, mark: Bookmark) -> "Will":
        if self._mark and self._mark.base != mark.base:
            self._steps = []
        self._mark = mark
        self._steps += mark.steps
        return self

    def write(self, rank: int, tensors: dict[str, Any]) -> None:
        assert self._mark
        mark, encoder = self._mark, Encoder()
        folder = self._files / mark.folder
        folder.mkdir(exist_ok=True)
        (folder / f"{rank}.json").unlink(missing_ok=True)
        trainer = mark.state and pickling.unpack(mark.state) | {"steps": self._steps}
        content = encoder.encode(tensors | {"trainer": trainer})
        torch.save({name: tensor.cpu() for name, tensor in encoder.tensors().items()}, folder / f"{rank}.pt")
        about = {"base": mark.base, "step": mark.step, "ranks": mark.ranks, "content": content}
        files.write_document(folder / f"{rank}.json", _KIND, _VERSION, about)


def catch_up(cluster: Any, folder: CheckpointFolder, saved: dict[str, Any]) -> list[Noted]:
    """Brings `saved` and the checkpoint forward, if an earlier run's ranks have saved a later step."""
    step = saved["step"]
    if not take_up(cluster, folder.path, saved):
        return []
    folder.write(saved)
    if cluster:
        cluster._forget(folder_for(folder.path))
    return [Noted(f"The workers had saved step {saved['step']:,} by themselves. The checkpoint was at {step:,}.")]


def take_up(cluster: Any, save: Path, saved: dict[str, Any]) -> bool:
    """Brings `saved` forward, if there is a whole later step on the workers, or among what a cluster has left here."""
    with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
        with suppress(Error):
            if cluster:
                cluster._get_quietly(folder_for(save), str(Path(scratch, "found")))
        sources = [[each / folder_for(save) for each in folders] for folders in job_archive.rescued()]
        sources.append(list(Path(scratch).iterdir()))
        steps = [_whole_step(folders, save) for folders in sources]
        found = max(steps, key=_step_of)
        if _step_of(found) <= saved["step"]:
            return False
        _apply(found, saved)
    return True


def _step_of(found: dict[Path, dict[str, Any]]) -> int:
    return max((int(each["step"]) for each in found.values()), default=0)


def _whole_step(folders: list[Path], save: Path) -> dict[Path, dict[str, Any]]:
    """The documents of one cluster's ranks, if all of them wrote the same step after this checkpoint."""
    paths = [path for folder in folders for path in folder.glob("*.json")]
    found = {path: files.read_document(path, _KIND, _VERSION) for path in paths}
    found = {path: each for path, each in found.items() if each["base"] == base_of(save)}
    found = {path: each for path, each in found.items() if each["step"] == _step_of(found)}
    return found if all(each["ranks"] == len(found) for each in found.values()) else {}


def _apply(found: dict[Path, dict[str, Any]], saved: dict[str, Any]) -> None:
    history = saved["history"]
    for path, each in found.items():
        part = decode(each["content"], torch.load(path.with_suffix(".pt"), weights_only=True))
        saved["model"] |= part["model"]
        saved["loss"] |= {key: value for key, value in part["loss"].items() if key in saved["loss"]}
        saved["optimizer"]["state"] |= part["state"]
        if trainer := part["trainer"]:
            for entry in trainer.pop("steps"):
                history.add(*entry)
            history.validations |= trainer.pop("validations")
            for group, settings in zip(saved["optimizer"]["param_groups"], trainer.pop("groups"), strict=True):
                group.update(settings)
            saved.update(trainer, position=migration.position_of(trainer["position"]))
