"""Lets the ranks on a cluster save the latest step by themselves when their kernel dies, and lets a resume use it.

Each rank writes its own tensors on its worker. Rank 0 also writes the trainer's state since the last checkpoint, which
the driver sends it with every update. The files continue only that one checkpoint.
They count as results, so `terminate` fetches them, and a resume can then use them without the cluster.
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


class RescuePoint(NamedTuple):
    """What a rank needs in order to write a rescue file for `step`."""

    folder: str
    base: int  # Identifies the checkpoint that the file continues.
    step: int
    ranks: int  # How many ranks write a file.
    steps: list[tuple[Any, ...]]  # What `History.add` takes, for each step since the last update.
    state: bytes | None  # The trainer's state, for rank 0 only.

    def after(self, earlier: "RescuePoint | None") -> "RescuePoint":
        """This point with all the steps since its checkpoint. It takes over `earlier`'s list, which may be long."""
        if earlier is None or earlier.base != self.base:
            return self
        earlier.steps.extend(self.steps)
        return self._replace(steps=earlier.steps)


def folder_for(save: Path) -> str:
    return f".rescue-{hashlib.sha256(f'{socket.gethostname()}{save}'.encode()).hexdigest()[:16]}"


def checkpoint_id(save: Path) -> int:
    """Identifies a checkpoint by its manifest, which names files that no other save has."""
    return zlib.crc32((save / MANIFEST).read_bytes())


class RescuePoints:
    """Runs in the driver. Makes a `RescuePoint` for each update, once there is a checkpoint."""

    def __init__(self, trainer: "Trainer", save: Path, ranks: int) -> None:
        self._trainer, self._save, self._folder, self._ranks = trainer, save, folder_for(save), ranks
        self._saved: object = None
        self._sent_steps = self._base = 0

    def __call__(self, engine_state: dict[str, Any]) -> RescuePoint | None:
        trainer, history = self._trainer, self._trainer.history
        if not trainer.saved.step:
            return None
        if self._saved != trainer.saved:
            self._saved, self._sent_steps, self._base = trainer.saved, trainer.saved.step, checkpoint_id(self._save)
        new, self._sent_steps = slice(self._sent_steps, None), history.step
        details = map(history.details_at, range(1, history.step + 1)[new])
        steps = list(zip(history.epochs[new], history.losses[new], history.lrs[new], details, strict=True))
        since_save = itertools.takewhile(lambda step: step >= trainer.saved.step, reversed(history.validations))
        validations = {step: history.validations[step] for step in sorted(since_save)}
        state = pickling.pack(trainer.loop_state() | engine_state | {"validations": validations})
        return RescuePoint(self._folder, self._base, history.step, self._ranks, steps, state)


def write(home: Path, point: RescuePoint, rank: int, tensors: dict[str, Any]) -> None:
    """Runs in a rank, once the driver is gone."""
    folder, encoder = home / point.folder, Encoder()
    folder.mkdir(exist_ok=True)
    (folder / f"{rank}.json").unlink(missing_ok=True)
    trainer = point.state and pickling.unpack(point.state) | {"steps": point.steps}
    content = encoder.encode(tensors | {"trainer": trainer})
    torch.save(encoder.tensors(), folder / f"{rank}.pt")
    about = {"base": point.base, "step": point.step, "ranks": point.ranks, "content": content}
    files.write_document(folder / f"{rank}.json", _KIND, _VERSION, about)


def catch_up(cluster: Any, folder: CheckpointFolder, saved: dict[str, Any]) -> list[Noted]:
    """Advances `saved` and the checkpoint, if the ranks of an earlier run have saved a later step."""
    step = saved["step"]
    if not load_later_step(cluster, folder.path, saved):
        return []
    folder.write(saved)
    if cluster:
        cluster._forget(folder_for(folder.path))
    return [Noted(f"The workers had saved step {saved['step']:,} by themselves. The checkpoint was at {step:,}.")]


def load_later_step(cluster: Any, save: Path, saved: dict[str, Any]) -> bool:
    """Advances `saved` to a later step that all ranks have saved, on the workers or in files fetched from them."""
    with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
        with suppress(Error):
            if cluster:
                cluster._get_quietly(folder_for(save), str(Path(scratch, "found")))
        sources = [[each / folder_for(save) for each in folders] for folders in job_archive.rescued()]
        sources.append(list(Path(scratch).iterdir()))
        steps = [_complete_step(folders, save) for folders in sources]
        found = max(steps, key=_step_of)
        if _step_of(found) <= saved["step"]:
            return False
        _apply(found, saved)
    return True


def _step_of(found: dict[Path, dict[str, Any]]) -> int:
    return max((int(each["step"]) for each in found.values()), default=0)


def _complete_step(folders: list[Path], save: Path) -> dict[Path, dict[str, Any]]:
    """The rescue files of one cluster, if all its ranks wrote the same step after this checkpoint."""
    paths = [path for folder in folders for path in folder.glob("*.json")]
    found = {path: files.read_document(path, _KIND, _VERSION) for path in paths}
    found = {path: each for path, each in found.items() if each["base"] == checkpoint_id(save)}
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
