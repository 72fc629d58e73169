"""Runs `fit` on worker 0 of a detached job, and writes the run's events to the journal."""

import contextlib
import dataclasses
import signal
import tempfile
from pathlib import Path
from typing import Any

from dlnb.core.events import Ended, Event, Noted, Printed, Started
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.detached import journal, pack_arguments
from dlnb.pipeline.detached.upload import UploadingFolder
from dlnb.pipeline.rng import generators
from dlnb.pipeline.run_state import carry_over
from dlnb.pipeline.session.arguments import Request
from dlnb.pipeline.session.backend import BackendOptions
from dlnb.pipeline.session.fit_call import FitCall
from dlnb.pipeline.training.run import latest
from dlnb.pipeline.view import View
from dlnb.workers.agent.jobs import buckets
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder, read
from dlnb.workers.calls.rank_processes import RankProcesses
from dlnb.workers.protocol.job_status import CHECKPOINT


def run_fit(home: WorkerFolder, job: JobFolder, rank_processes: RankProcesses, place: str) -> bool:
    """Returns False if the run has failed."""
    view = _JournalView(home, job)
    signal.signal(signal.SIGTERM, view.on_signal)
    if target := read(job.signed)["outputs"].get(CHECKPOINT):
        folder: CheckpointFolder = UploadingFolder(job.work, buckets.location_of(target), place, job.journal, view.emit)
    else:
        folder = CheckpointFolder(job.work / CHECKPOINT, f"{place}, once it is fetched from worker 0")
        folder.path.mkdir(exist_ok=True)
        folder.set_pending_job(None)
    folder.place = place
    try:
        with tempfile.TemporaryDirectory(dir=job.folder) as offload_folder:
            arguments = pack_arguments.unpack(job.work)
            generators.restore(arguments.pop("rng_state"))
            carry_over.remember(arguments["optimizer"], arguments.pop("carried"))
            backend_options = BackendOptions(True, rank_processes=rank_processes, offload_folder=Path(offload_folder))
            request = dataclasses.replace(Request.of(arguments), folder=folder, backend_options=backend_options)
            FitCall(request, view).start()
    except BaseException as error:
        view.journal.write(journal.Raised(type(error).__name__))
        view.ended = Ended("failed", view.ended.elapsed, error_notes.report(error, with_frames=True))
        print(f"{type(error).__name__}: {error}", flush=True)  # The journal has the traceback.
    finally:
        view.journal.write(view.ended)
        if isinstance(folder, UploadingFolder):
            folder.send()
        (folder.path / ".lock").unlink(missing_ok=True)
    return view.ended.status != "failed"


class _JournalView(View):
    def __init__(self, home: WorkerFolder, job: JobFolder) -> None:
        super().__init__(progress=False, background=False)
        self._home, self._job = home, job
        self.journal, self.ended = journal.Writer(job.journal), Ended("failed", 0.0)

    def on_signal(self, number: int, _frame: Any) -> None:
        if not self._stop():
            raise SystemExit(128 + number)

    def _stop(self) -> bool:
        if (run := latest()) and run._trainer:
            run._trainer.stop_asked = True
        return run is not None

    def _handled_elsewhere(self, event: Event) -> bool:
        if isinstance(event, Printed):
            return super()._handled_elsewhere(event)
        with contextlib.suppress(OSError):  # The next save reports a full disk.
            if isinstance(event, Started) and (run := latest()):
                self.journal.write(run.plan)
            self.journal.write(event)
        if self._job.stop.exists():
            self._stop()
        return False

    def close(self, ended: Ended) -> None:
        if ended.status == "stopped" and (warned := self._home.shutdown_notice()):
            self.emit(Noted(f"The run stopped early, since {warned.reason}. `resume` goes on with it.", warning=True))
        self.ended = ended
        super().close(ended)
