"""What comes before and after a job's own code. Each runs as a process, so that it is logged and can be stopped."""

import json
import sys
from pathlib import Path
from typing import Any

from dlnb.workers import shipping
from dlnb.workers.agent import buckets
from dlnb.workers.agent.environments import Environments, NotBuilt
from dlnb.workers.agent.home import Home, JobFolder, read


def prepare(home: Home, job: JobFolder) -> None:
    spec, private, settings = job.spec, read(job.signed), home.settings
    python = settings["python"]
    if private["requirements"] or private["pins"]:
        environments = Environments(home.folder.parent, Path(settings["pip"]), print)
        python = environments.provide(settings["minor"], private["pins"], private["requirements"], [python])
    job.update(python=python)
    for name, source in private["inputs"].items():
        print(f"dlnb: downloading {source['url']}")
        buckets.choose(source).download(job.work / name)
    for shared in home.files.iterdir():  # What `put` sent is there for every job.
        own = job.work / shared.name
        if not (own.exists() or shared.name in spec["outputs"] or shared.match("job-[0-9]*")):
            own.symlink_to(shared)
    (job.folder / "before.json").write_text(json.dumps(_stamps(job.work)))


def upload(home: Home, job: JobFolder) -> None:
    """Sends outputs to S3, and notes what exists on this disk alone."""
    outputs, targets = job.spec["outputs"], read(job.signed)["outputs"]
    present = [name for name in outputs if (job.work / name).exists()]
    problems, unsent = [], []
    for name in [name for name in present if name in targets]:
        try:
            buckets.choose(targets[name]).upload(job.work / name)
            print(f"dlnb: uploaded {targets[name]['url']}")
        except Exception as error:
            unsent.append(name)
            problems.append(f"{job.work.name}/{name} could not be uploaded to {targets[name]['url']}: {error}")
            print(f"dlnb: {problems[-1]}")
    if targets and job.state()["outcome"] != "finished":  # The machine may be gone before anyone asks why.
        try:
            buckets.choose(next(iter(targets.values()))).upload_beside(job.log, f".job-{job.number}.log")
        except Exception as error:
            print(f"dlnb: this log could not be uploaded: {error}")
    left = _undeclared(job, outputs)
    results = any(job.folder.glob("results/*.pkl"))
    stranded = unsent + ([] if outputs and present == outputs else left)  # Beside all its outputs, they are scraps.
    holds = stranded or results or set(present) - set(targets)
    report = {"holds": bool(holds), "present": present, "problems": problems, "left": left[:20], "stranded": stranded}
    (job.folder / "uploaded.json").write_text(json.dumps(report))


def _stamps(folder: Path) -> dict[str, Any]:
    def skip(path: Path) -> bool:
        to_shared = path.parent == folder and path.exists() and path.resolve().parent == folder.resolve().parent
        return (path.is_symlink() and not to_shared) or path.name == "__pycache__"

    entries = shipping.survey(folder, skip=skip)
    return {entry.name: [entry.size, entry.path.stat().st_mtime_ns] for entry in entries if entry.size is not None}


def _undeclared(job: JobFolder, outputs: list[str]) -> list[str]:
    if not (job.folder / "before.json").exists():
        return []
    before = json.loads((job.folder / "before.json").read_bytes())
    changed = (Path(name) for name, stamp in _stamps(job.work).items() if before.get(name) != stamp)
    return sorted({path.parts[0] for path in changed if not any(map(path.is_relative_to, outputs))})


def main(errand: str, folder: str, number: str) -> None:
    home = Home(Path(folder))
    try:
        {"prepare": prepare, "upload": upload}[errand](home, JobFolder(home, int(number)))
    except NotBuilt:
        sys.exit(1)  # pip has said why.
    except OSError as error:
        sys.exit(f"dlnb: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
