"""The function that a detached job runs on each worker. Worker 0 runs `fit`, and the others only host ranks."""

import os
from pathlib import Path

from dlnb.workers.agent import runner
from dlnb.workers.agent.ranks import rank_supervisor
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder
from dlnb.workers.calls.rank_processes import RankProcesses


def run_worker(place: str, lines: dict[str, str], secret: str) -> None:
    home = WorkerFolder(Path.cwd().parents[1])
    if int(os.environ["GROUP_RANK"]):
        rank_supervisor.join(home, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), secret)
    runner.use_local_modules({"modules": {}, "sources": lines}, home.folder)
    # Connect first, so that the other workers learn of this process's end, whatever ends it.
    rank_processes = RankProcesses.in_job(home.folder, secret, lambda event: None)
    try:
        from dlnb.pipeline.detached.main_rank0 import run_fit

        went_well = run_fit(home, JobFolder(home, int(os.environ["DLNB_JOB"])), rank_processes, place)
    finally:
        rank_processes.close()
    if not went_well:
        os._exit(1)  # An exception would put dlnb's frames in the log.
