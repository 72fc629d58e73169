"""The steps before and after a job's own code. Each is a process, so that it is logged and can be stopped."""

import json
import sys
from pathlib import Path
from typing import Any

from dlnb.core import files
from dlnb.workers.agent.environments import Environments, NotBuilt
from dlnb.workers.agent.jobs import buckets, job_files
from dlnb.workers.agent.storage.results import Results, has_results_for_wait
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder, read


def prepare(home: WorkerFolder, job: JobFolder) -> None:
    spec, private, settings = job.spec, read(job.signed), home.settings
    python = settings["python"]
    if private["requirements"] or private["pins"]:
        environments = Environments(home.folder.parent, Path(settings["pip"]), print)
        python = environments.provide(settings["minor"], private["pins"], private["requirements"], [python])
    job.update(python=python)
    for name, source in private["inputs"].items():
        print(f"dlnb: downloading {source['url']}")
        buckets.location_of(source).download(job.work / name)
        for output, target in private["outputs"].items():
            if target["url"] == source["url"] and not spec["about"].get("led"):
                _back_up(home, job, name, output, buckets.location_of(target))
    if spec["outputs"] or not spec["about"].get("led"):  # In a detached run, only worker 0 uses this folder.
        job_files.provide(home, job)
    files.replace(job.before, json.dumps(dict(Results(home).walk(job.work))).encode(), durable=False)


def _back_up(home: WorkerFolder, job: JobFolder, name: str, output: str, place: buckets.S3Location) -> None:
    """Keeps an input that an output will replace. At the job's end, a spot worker would have no time for that."""
    backup, beside = place.beside(f".before{_suffix(home, job)}"), False
    try:
        backup.upload(job.work / name)
        print(f"dlnb: {output} will replace {place.url}, which is kept as {backup.url}")
    except Exception as error:
        print(f"dlnb: {place.url} could not be copied, so it won't be replaced: {error}")
        beside = True
    job.update(beside=job.state().get("beside", {}) | {output: beside})


def _suffix(home: WorkerFolder, job: JobFolder) -> str:
    return f".job-{job.number}-{home.folder.name.rpartition('-')[0]}"


def upload(home: WorkerFolder, job: JobFolder) -> None:
    """Uploads the job's outputs to S3, and records which results exist only on this disk."""
    outputs, private = job.spec["outputs"], read(job.signed)
    present = [name for name in outputs if (job.work / name).exists()]
    places = {name: buckets.location_of(target) for name, target in private["outputs"].items()}
    problems, unsent, moved = [], [], dict[str, str]()
    for name in [name for name in present if name in places]:
        url = places[name].url
        try:
            if _must_go_beside(job, name, places[name]):
                places[name] = places[name].beside(_suffix(home, job))
                print(f"dlnb: {url} is taken, so this job's {name} goes beside it.")
            places[name].upload(job.work / name)
            print(f"dlnb: uploaded {places[name].url}")
            moved |= {name: places[name].url} if places[name].url != url else {}
        except Exception as error:
            unsent.append(name)
            problems.append(f"{job.work.name}/{name} could not be uploaded to {url}: {error}")
            print(f"dlnb: {problems[-1]}")
    if places and job.state()["outcome"] != "finished":  # The machine may be gone before the log is read.
        try:
            next(iter(places.values())).upload_beside(job.log, f".job-{job.number}.log")
        except Exception as error:
            print(f"dlnb: this log could not be uploaded: {error}")
    if damaged := job_files.take_back(home, job):
        job.update(damaged=damaged)
    report: dict[str, Any] = {"present": present, "problems": problems, "moved": moved, "stranded": unsent}
    stranded = report["stranded"] = Results(home).stranded(job, report)
    left = [name for name in stranded if name not in unsent]
    report |= {"holds": bool(stranded) or has_results_for_wait(home, job, report), "left": left[:20]}
    (job.folder / "uploaded.json").write_text(json.dumps(report))


def _must_go_beside(job: JobFolder, name: str, place: buckets.S3Location) -> bool:
    """Whether the output's address is taken. A job may replace an input that it has backed up."""
    if job.spec["about"].get("led"):  # A detached run continues its own checkpoint.
        return False
    beside = job.state().get("beside", {})
    if name not in beside:  # Decide once: a second try would mistake the first try's files for another job's.
        try:
            beside[name] = place.is_taken()
        except Exception as error:  # A role may be allowed to write, and not to list.
            print(f"dlnb: {place.url} could not be listed, so it counts as taken: {error}")
            beside[name] = True
        job.update(beside=beside)
    return bool(beside[name])


def main(step: str, folder: str, number: str) -> None:
    home = WorkerFolder(Path(folder))
    try:
        {"prepare": prepare, "upload": upload}[step](home, JobFolder(home, int(number)))
    except NotBuilt:
        sys.exit(1)  # pip has printed the reason.
    except OSError as error:
        sys.exit(f"dlnb: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
