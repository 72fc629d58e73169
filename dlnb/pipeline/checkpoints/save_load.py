"""Writes and reads a folder that holds one checkpoint. docs/checkpoints.md describes the format.

A save writes its tensors under new names, and then replaces the manifest that points to them.
"""

import itertools
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from dlnb.core import files
from dlnb.core.errors import BadValue, Busy, Missing, WriteFailed
from dlnb.pipeline.checkpoints import migration, tensor_files
from dlnb.pipeline.common import disk, pages
from dlnb.pipeline.common.digests import quick_digest
from dlnb.pipeline.common.serialization import Encoder, decode
from dlnb.pipeline.common.trees import map_tensors
from dlnb.pipeline.optim.train_state import owned, split_snapshot
from dlnb.pipeline.run_state.history import History

KIND, VERSION = "dlnb checkpoint", 2
MANIFEST = "checkpoint.json"
_JOB = "dlnb checkpoint's job"
_TENSOR_FILE = re.compile(r"(weights|frozen|best|state|history\d+)-[0-9a-f]{12}\.safetensors")
_BLOCK = 64  # Steps. The history's files hold whole blocks, and the state has the steps after the last one.


class CheckpointFolder:
    def __init__(self, path: Path, title: str = "") -> None:
        """`title` is the place as the user knows it. It differs from `path` if that is only a copy."""
        self.path, self.title = path, title or str(path)
        self._manifest, self._job = path / MANIFEST, path / ".dlnb-job.json"
        self.place = self.title  # What the user passes to dlnb.load.
        self._drafts = path / ".dlnb-partial"
        # While this file exists, a missing manifest means a killed first save.
        self._first_save = self._drafts / "first"
        self._verified = False  # Only the first save is read back.
        self._entries: dict[str, Any] = {}  # The manifest as it was last read or written.
        self._lock = filelock.FileLock(path / ".lock", thread_local=False)

    def lock(self) -> None:
        """Creates the folder and locks it, since two runs would delete each other's files."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(NotImplementedError):  # Some network file systems have no locks.
                self._lock.acquire(timeout=0)
            trial = self.path / ".writable"
            trial.write_bytes(b"dlnb")
            trial.unlink()
        except filelock.Timeout:
            raise Busy(f"Another run is saving to {self.path}. Stop it, or choose another `save`.") from None
        except OSError as error:
            raise BadValue(
                f"Can't write to the folder {self.path} ({error.strerror}). Choose another `save`."
            ) from None
        self._require_manifest()

    def _require_manifest(self) -> None:
        """Refuses a folder that has tensors and no manifest, since a save would delete them."""
        if self.has_checkpoint() or self._first_save.exists():
            return
        if found := sorted(file.name for file in self.path.glob("*") if _TENSOR_FILE.fullmatch(file.name)):
            raise BadValue(
                f"{self.title} has a checkpoint's tensors, such as {found[-1]}, but not its {MANIFEST}. Copy that file "
                "back, or choose another folder. The weights file opens with safetensors.torch.load_file."
            )

    def unlock(self) -> None:
        self._lock.release(force=True)

    def has_checkpoint(self) -> bool:
        return self._manifest.exists()

    def pending_job(self) -> dict[str, Any] | None:
        """The detached job that may have a later checkpoint for this folder, if there is one."""
        return files.read_document(self._job, _JOB, 1)["job"] if self._job.exists() else None

    def set_pending_job(self, job: dict[str, Any] | None) -> None:
        """The job's own copy of the folder has None here, which clears the entry when that copy is fetched."""
        files.write_document(self._job, _JOB, 1, {"job": job})

    def write(self, state: dict[str, Any]) -> None:
        """Saves the parts of `state` that have changed. Weights get files of their own, under the model's keys."""
        rest, stamp = dict(state), uuid.uuid4().hex[:12]
        model, frozen, history = rest.pop("model"), set(rest.pop("frozen")), rest["history"]
        spans = _spans(history.step)
        rest["history"] = history.piece(max((stop for _, stop in spans.values()), default=0), history.step)
        parts = {
            "weights": {name: value for name, value in model.items() if name not in frozen},
            "frozen": {name: value for name, value in model.items() if name in frozen},
            "best": rest.pop("best_weights"),
            "state": rest,
        }
        digests = {part: quick_digest(parts[part]) for part in ("frozen", "best")}
        digests |= {part: f"steps {start + 1} to {stop}" for part, (start, stop) in spans.items()}
        manifest: dict[str, Any] = {"step": state["step"], "result": rest.pop("result")}
        try:
            self._drafts.mkdir(exist_ok=True)  # Keeps the leftovers of a killed save apart from the user's files.
            if not self.has_checkpoint():
                self._first_save.touch()
            for part in (*parts, *spans):
                earlier, digest = self._entries.get(part, {}), digests.get(part)
                if digest and earlier.get("digest") == digest and (self.path / earlier["file"]).exists():
                    manifest[part] = earlier
                elif content := parts[part] if part in parts else history.piece(*spans[part]):
                    encoder, file = Encoder(), self.path / f"{part}-{stamp}.safetensors"
                    manifest[part] = {"file": file.name, "content": encoder.encode(content), "digest": digest}
                    manifest[part]["checksum"] = self._write_tensors(encoder.met, manifest[part])
            files.write_document(self._manifest, KIND, VERSION, manifest)
            self._entries, self._verified = manifest, True
        except (OSError, SafetensorError) as error:
            kept = "The earlier checkpoint is intact, and the" if self.has_checkpoint() else "The"
            raise WriteFailed(
                f"Step {state['step']} could not be saved to {self.path} ({error}). {kept} model and optimizer "
                "hold this step. Make room, or save elsewhere."
            ) from error
        finally:
            self._delete_unused_files()

    def keep_copy(self) -> str:
        """Copies the present checkpoint into a subfolder, and returns that subfolder's place."""
        with self._opened() as manifest:
            names = (f"step-{manifest['step']}" + f"-{number}" * (number > 1) for number in itertools.count(1))
        copy = self.path / next(name for name in names if not (self.path / name).exists())
        copy.mkdir()
        for name in (*self.files(), MANIFEST):
            try:
                os.link(self.path / name, copy / name)  # A link is safe, since no save writes into an existing file.
            except OSError:  # Not every file system has links.
                shutil.copyfile(self.path / name, copy / name)
        return f"{self.place}/{copy.name}"

    def read(self) -> dict[str, Any]:
        with self._opened() as manifest:
            weights, frozen, best = (self._part(manifest.get(part)) for part in ("weights", "frozen", "best"))
            self._entries = manifest
            parts = {"model": frozen | weights, "frozen": list(frozen), "best_weights": best}
            rest = self._part(manifest["state"])
            # The user's objects may keep what they are given.
            rest = {key: value if key == "optimizer" else map_tensors(owned, value) for key, value in rest.items()}
            state = {**rest, **parts, "result": manifest["result"]}
            if manifest["version"] == 1:
                state, pieces = migration.from_version_1(state), []
            else:
                pieces = [self._part(manifest[part]) for part in _spans(manifest["step"])]
            return state | {"history": History.from_pieces([*pieces, state["history"]])}

    def result(self) -> dict[str, Any]:
        """The weights that the run would leave in the model if it ended at this checkpoint."""
        if not self.has_checkpoint():
            self._require_manifest()
            raise Missing(f"There is no checkpoint in {self.title}. Give the folder that was passed as `save`.")
        with self._opened() as manifest:
            # A weight that was frozen after the best step is in both parts. Its best value wins.
            return self._part(manifest.get("frozen")) | split_snapshot(self._part(manifest[manifest["result"]]))[0]

    def files(self, result_only: bool = False) -> list[str]:
        """The names of the tensor files that `read` needs, or with `result_only` those that `result` needs."""
        with self._opened() as manifest:
            parts = ("frozen", manifest["result"]) if result_only else manifest
            return [_file_of(manifest[part]) for part in parts if isinstance(manifest.get(part), dict)]

    @contextmanager
    def _opened(self) -> Iterator[dict[str, Any]]:
        manifest = files.read_document(self._manifest, KIND, VERSION)
        try:
            yield manifest
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise BadValue(
                f"The checkpoint in {self.title} is damaged or incomplete ({type(error).__name__}: {error}). "
                "Restore all of the folder from a copy."
            ) from None

    def _write_tensors(self, tensors: dict[str, torch.Tensor], entry: dict[str, Any]) -> int:
        """Returns the entry's checksum."""
        draft = self._drafts / entry["file"]
        checksum = tensor_files.write(tensors, draft, _checksum_of_content(entry))
        files.flush(draft)
        if not self._verified and _checksum(entry, draft) != checksum:
            raise OSError(f"{draft.name} reads back differently")
        draft.replace(self.path / draft.name)
        files.flush(self.path)
        return checksum

    def _part(self, entry: dict[str, Any] | None) -> dict[str, Any]:
        """Its large tensors map the file, so they take no memory until they are read, a piece at a time."""
        if entry is None:
            return {}
        if _checksum(entry, file := self.path / _file_of(entry)) != entry["checksum"]:
            raise ValueError(f"{entry['file']} or its entry has changed since it was saved")
        tensors = {
            name: tensor if tensor.nbytes >= pages.SMALL and pages.mapping_of(tensor) else disk.copy_in_ram(tensor)
            for name, tensor in load_file(file).items()
        }
        return dict(decode(entry["content"], tensors))

    def _delete_unused_files(self) -> None:
        """Deletes the tensor files that the manifest doesn't name: older ones, and those of a failed save."""
        with suppress(OSError):
            named = self._manifest.read_text("utf-8") if self.has_checkpoint() else ""
            for file in self.path.iterdir():
                if _TENSOR_FILE.fullmatch(file.name) and file.name not in named:
                    file.unlink()
        shutil.rmtree(self._drafts, ignore_errors=True)


def _spans(step: int) -> dict[str, tuple[int, int]]:
    """The steps in each file of the history, oldest first. The last step is in none, since it may yet be validated.

    The files follow the binary digits of the number of blocks: 11 blocks are in files of 8, 2 and 1. So there are few
    files, and a save rarely writes one.
    """
    blocks, start, spans = max(0, step - 1) // _BLOCK, 0, {}
    for digit in reversed(range(blocks.bit_length())):
        if blocks >> digit & 1:
            spans[f"history{digit}"] = start, start + (_BLOCK << digit)
            start += _BLOCK << digit
    return spans


def _checksum(entry: dict[str, Any], path: Path) -> int:
    checksum = _checksum_of_content(entry)
    with path.open("rb") as file:
        while piece := file.read(2**20):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _checksum_of_content(entry: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(entry["content"]).encode())


def _file_of(entry: dict[str, Any]) -> str:
    if not _TENSOR_FILE.fullmatch(entry["file"]):
        raise ValueError(f"{entry['file']!r} is not one of its files")
    return str(entry["file"])
