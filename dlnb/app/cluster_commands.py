"""The `dlnb` commands for workers."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlnb import workers
from dlnb.core.errors import BadValue, Error, Missing, Refusal, with_notes
from dlnb.core.lines import format_table
from dlnb.workers.magic import EC2

if TYPE_CHECKING:
    from dlnb.workers.cluster import Cluster
    from dlnb.workers.jobs.job import Job

Options = argparse.Namespace
_UNFETCHED = 3  # The exit status of a `dlnb terminate` that could not fetch the results, and so terminated nothing.
_FLAGS = {flag.keyword: flag for flag in EC2.flags if flag.keyword not in ("env", "out", "fetch")}
_FOR_ANY_WORKER = ("name", "requirements", "env")  # The flags that local and SSH workers take too.


def add_to(commands: Any) -> None:
    def command(name: str, about: str, run: Callable[[Options], object], *flags: str) -> Any:
        parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        parser.set_defaults(run=partial(_run_and_report_errors, run))
        if name not in ("launch", "list", "worker"):
            parser.add_argument("cluster", help="its name")
        for flag in map(_FLAGS.__getitem__, flags):
            how: dict[str, Any] = {"metavar": flag.placeholder, "type": int if flag.kind == "value" else str}
            how = {"action": "store_true", "default": None} if flag.kind == "switch" else how
            parser.add_argument(flag.name, help=flag.help.replace(", or {a list}", ""), **how)
        return parser

    launch = command("launch", "Launch workers, and print the cluster's name.", _launch, *_FLAGS)
    launch.add_argument("what", nargs="+", metavar="TYPE", help="such as g5.xlarge; or local; or ssh and its hosts")
    launch.add_argument(
        "--env", action="append", metavar="NAME[=VALUE]", help="without a value, it is taken from this shell"
    )
    listing = command("list", "List the clusters, or one's jobs.", _list, "profile", "region")
    listing.add_argument("cluster", nargs="?", help="its name")
    submit = command("submit", "Queue a script or a folder, and print the job's number.", _submit, "requirements")
    for name in ("input", "output"):
        submit.add_argument(f"--{name}", action="append", metavar="[NAME=]PLACE", help="a local path or s3://")
    submit.add_argument("--retries", type=int, default=0, metavar="N")
    submit.add_argument("--per-gpu", action="store_true", help="one process for each GPU")
    submit.usage = "dlnb submit [flags] cluster script [its arguments]"
    submit.add_argument("script", nargs=argparse.REMAINDER, help="a script or a folder, and its own arguments")
    for name, about, run in [
        ("logs", "Print a job's log.", lambda options: print(_job(options).logs(), end="")),
        ("wait", "Follow a job to its end, and fetch its outputs.", _wait),
        ("cancel", "Cancel a job.", _cancel),
    ]:
        command(name, about, run).add_argument("job", type=int, nargs="?", help="its number (default: the latest)")
    terminate = command("terminate", "Fetch its results, and terminate a cluster.", _terminate, "profile", "region")
    terminate.add_argument("--no-fetch", action="store_true", help="don't fetch its results first")
    worker = command("worker", "Run a worker's agent in the foreground. A launch starts one by itself.", _worker)
    worker.add_argument("folder", type=Path, help="the worker's folder")


def _run_and_report_errors(run: Callable[[Options], object], options: Options) -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # An interrupt undoes a launch.
    try:
        run(options)
    except (Error, KeyboardInterrupt) as error:
        print(f"dlnb {options.command}: {as_command_error(error)}", file=sys.stderr)
        if isinstance(error, Error) and error._left_unfetched:
            sys.exit(_UNFETCHED)
        sys.exit(2 if isinstance(error, Refusal) else 1 if isinstance(error, Error) else 130)


def as_command_error(error: BaseException) -> str:
    """The error and its notes, with the flags and commands that a terminal takes."""
    text = with_notes(str(error) or "Interrupted.", error)
    return EC2.reword(text.replace("`fetch=False`", "--no-fetch")).replace("`%ec2 ", "`dlnb ")


def _launch(options: Options) -> None:
    given = {name: value for name in _FLAGS if (value := getattr(options, name)) is not None}
    given["env"] = dict(map(_variable, options.env or ()))
    kind, *hosts = options.what
    allowed = {"local": (*_FOR_ANY_WORKER, "count"), "ssh": _FOR_ANY_WORKER}.get(kind, given)
    if wrong := [name for name in given if name not in allowed]:
        raise BadValue(f"`{wrong[0]}` is not for {kind} workers.")
    if hosts and kind != "ssh":
        raise BadValue(f"{hosts[0]} is one word too many.")
    launch = {"local": workers.local, "ssh": partial(workers.ssh, hosts)}.get(kind, partial(workers.ec2, kind))
    print(launch(**given).name)  # type: ignore[operator]


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise BadValue(f"`env`: this shell has no {name}. Export it, or write {name}=VALUE.")
    return name, value if equals else os.environ[name]


def _attach(name: str) -> "Cluster":
    """Unlike dlnb.workers.attach, this starts no stopped worker. A fetch does that when it needs one."""
    from dlnb.workers import view
    from dlnb.workers.launch import find_clusters

    with view.showing() as emit:
        return find_clusters.attach(name, emit)


def _list(options: Options) -> None:
    if not options.cluster:
        from dlnb.workers.launch import find_clusters

        print(find_clusters.shown(options.profile, options.region))
        return
    cluster = _attach(options.cluster)
    if cluster._ended:
        print(*cluster.jobs(), sep="\n")
        return
    condition = cluster._status()
    rows = [("worker", "host", "state")]
    for number, worker in enumerate(condition.workers):
        rows.append((str(number), worker.place.host or "this machine", f"{worker.state} {worker.why}"))
    jobs = [("job", "what", "status"), *([*map(str, job)] for job in condition.jobs)]
    print(*format_table(rows), "", *format_table(jobs), sep="\n")


def _submit(options: Options) -> None:
    script = options.script[options.script[:1] == ["--"] :]
    if not script or script[0].startswith("-"):
        raise BadValue("Write dlnb submit [flags] CLUSTER SCRIPT [its arguments], with the flags first.")
    for flag in {"--input", "--output", "--retries", "--requirements", "--per-gpu"}.intersection(script):
        print(f"dlnb submit: {flag} goes to the script. For dlnb, write it before the cluster.", file=sys.stderr)
    how = {name: getattr(options, name) for name in ("requirements", "retries", "per_gpu")}
    how.update(inputs=_places(options.input), outputs=_places(options.output))
    job = _attach(options.cluster).submit(script[0], *script[1:], **how)
    print(job._number, flush=True)


def _places(texts: list[str] | None) -> list[Any]:
    """Parses [NAME=]PLACE. An equals sign after a slash is part of the path, as in s3://bucket/lr=0.1."""
    return [{found[1]: found[2]} if (found := re.fullmatch(r"([\w.-]+)=(.+)", text)) else text for text in texts or ()]


def _job(options: Options) -> "Job":
    from dlnb.workers.cluster import cluster_of, from_archive
    from dlnb.workers.state import cluster_record

    # A job whose results are on this machine answers without AWS being asked.
    record = cluster_record.named(options.cluster)
    cluster = cluster_of(record) if record else from_archive(options.cluster) or _attach(options.cluster)
    jobs = cluster.jobs()
    found = [job for job in jobs if options.job in (None, job._number)]
    if not found:
        which = "yet" if options.job is None else options.job
        raise Missing(f"{options.cluster} has no job {which}. dlnb list {options.cluster} shows its jobs.")
    return found[-1]


def _wait(options: Options) -> None:
    for rank, result in enumerate(_job(options).wait()):
        if result is not None:
            print(f"Rank {rank} returned {result!r}")


def _cancel(options: Options) -> None:
    job = _job(options)
    job.cancel()
    print(f"Job {job._number} is {job.status}.")


def _terminate(options: Options) -> None:
    from dlnb.workers import view
    from dlnb.workers.launch import find_clusters

    with view.showing() as emit:
        cluster = find_clusters.named(options.cluster, emit, options.profile, options.region)
    cluster.terminate(fetch=not options.no_fetch)
    print(f"{cluster.name} is terminated.")


def _worker(options: Options) -> None:
    from dlnb.workers.transport import ssh_command

    ssh_command.require()
    from dlnb.workers.agent import daemon

    daemon.serve_in_front(options.folder)
