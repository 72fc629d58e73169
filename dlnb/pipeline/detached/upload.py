"""A checkpoint folder on worker 0 that uploads each save to S3.

The job may have no right to delete there. So each part of a checkpoint alternates between two names: a save overwrites
the one that the manifest in S3 does not use, and uploads the manifest last.
"""

import json
from pathlib import Path
from typing import Any

from dlnb.core.events import Emit, Noted
from dlnb.pipeline.checkpoints.save_load import MANIFEST, CheckpointFolder
from dlnb.pipeline.detached import journal
from dlnb.workers.agent.jobs.buckets import S3Location
from dlnb.workers.protocol.job_status import CHECKPOINT, UNSENT


class UploadingFolder(CheckpointFolder):
    def __init__(self, work: Path, place: S3Location, title: str, events: Path, emit: Emit) -> None:
        super().__init__(work / UNSENT, title)
        self._place, self._events, self._emit = place, events, emit
        # This empty folder is the job's output. While it is missing, the worker counts as holding an unsent result.
        self._all_sent = work / CHECKPOINT
        self._all_sent.mkdir()
        # For each part in S3, the name of its file here and in S3.
        self._sent = {name: (entry["file"],) * 2 for name, entry in self._parts(self._document()).items()}
        self._copies: list[Path] = []  # Kept checkpoints that S3 does not have yet.

    def keep_copy(self) -> str:
        """The copy is sent before the next save, which replaces the same checkpoint in S3."""
        place = super().keep_copy()
        self._copies.append(self.path / place.rpartition("/")[2])
        if self._all_sent.exists():
            self._all_sent.rmdir()
        return place

    def write(self, state: dict[str, Any]) -> None:
        if self._all_sent.exists():
            self._all_sent.rmdir()
        super().write(state)
        self.send()

    def send(self) -> None:
        try:
            if not self._all_sent.exists() and self.has_checkpoint():
                self._send_checkpoint()
            self._place.upload_beside(self._events, f"/{journal.NAME}")
        except Exception as error:
            if not self._all_sent.exists():
                where = f"It is on worker 0, in {self.path.parent.name}/{self.path.name}"
                self._emit(Noted(f"The checkpoint could not be sent to {self.title}: {error}. {where}.", warning=True))

    def _send_checkpoint(self) -> None:
        while self._copies:
            copy = self._copies[0]
            for name in (*CheckpointFolder(copy).files(), MANIFEST):
                self._place.upload_beside(copy / name, f"/{copy.name}/{name}")
            self._copies.pop(0)
        document, sent = self._document(), dict(self._sent)
        for name, entry in self._parts(document).items():
            here, there = sent.get(name, ("", ""))
            if here != entry["file"]:
                there = f"{name}-{int(there == f'{name}-{0:012}.safetensors'):012}.safetensors"
                self._place.upload_beside(self.path / entry["file"], f"/{there}")
            sent[name], entry["file"] = (entry["file"], there), there
        renamed = self.path / ".sent.json"
        renamed.write_text(json.dumps(document))
        self._place.upload_beside(renamed, f"/{MANIFEST}")
        renamed.unlink()
        self._sent = sent
        self._all_sent.mkdir()

    def _document(self) -> dict[str, Any]:
        return json.loads(self._manifest.read_bytes()) if self.has_checkpoint() else {}

    @staticmethod
    def _parts(document: dict[str, Any]) -> dict[str, Any]:
        return {name: entry for name, entry in document.items() if isinstance(entry, dict)}
