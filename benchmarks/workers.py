"""Workers over a real sshd on loopback, beside ssh and scp; and a listing of 200 instances in moto."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import dlnb
from benchmarks.timing import in_turn, print_table, ratios, run_parts, spread
from tests.support import sshd


def timed(action: Callable[[], Any]) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return measure


@contextlib.contextmanager
def one_host() -> Iterator[tuple[Any, list[str], Path]]:
    """A cluster, the options that give ssh and scp the same host, and a scratch folder."""
    with tempfile.TemporaryDirectory() as name, sshd.hosts(Path(name), 1) as ([machine], config):
        settings = {"DLNB_SSH_CONFIG": config, "DLNB_HOME": f"{name}/state"}
        with mock.patch.dict(os.environ, settings), dlnb.workers.ssh(machine.host) as cluster:
            yield cluster, ["-F", config, f"-oPort={machine.port}"], Path(name)


def call() -> None:
    with one_host() as (cluster, options, folder):
        shared = ["ssh", *options, "-oControlMaster=auto", f"-oControlPath={folder}/master", "127.0.0.1"]
        subprocess.run([*shared[:-1], "-fN", "127.0.0.1"], check=True)
        try:
            contenders = {
                "`cluster.run`": timed(lambda: cluster.run(lambda x: x + 1, 1)),
                "`python -c` over an open ssh connection": timed(
                    lambda: subprocess.run([*shared, sys.executable, "-c", "pass"], check=True)
                ),
            }
            first = contenders["`cluster.run`"]()
            times = in_turn(contenders, 100)
        finally:
            subprocess.run([*shared[:-1], "-Oexit", "127.0.0.1"], capture_output=True)
    ours = times["`cluster.run`"]
    rows = [
        (name, spread([1000 * t for t in each], "{:.1f} ms"), spread(ratios(each, ours)))
        for name, each in times.items()
    ]
    print_table(["A warm call", "Time", "Against `cluster.run`"], rows)
    print(f"\nThe first call took {1000 * first:.0f} ms, and the slowest warm one {1000 * max(ours):.0f} ms.")


def put() -> None:
    rows = []
    with one_host() as (cluster, options, folder):
        (folder / "many").mkdir()
        for number in range(2000):
            (folder / "many" / str(number)).write_bytes(os.urandom(20_000))
        with (folder / "large").open("wb") as file:
            for _ in range(1000):
                file.write(os.urandom(1_000_000))
        for name, title, size in [("large", "One file of 1 GB", 1e9), ("many", "2,000 files of 20 kB", 4e7)]:
            source, target = folder / name, folder / "copy"

            def fresh(action: Callable[[], Any], target: Path = target) -> Callable[[], float]:
                def measure() -> float:
                    subprocess.run(["rm", "-rf", target], check=True)
                    cluster._workers[0].close_connections()  # So that both pay for a new connection.
                    return timed(action)()

                return measure

            scp = ["scp", "-qr", *options, str(source), f"127.0.0.1:{target}"]
            contenders = {
                "put": fresh(lambda source=source, target=target: cluster.put(source, target)),
                "scp": fresh(lambda scp=scp: subprocess.run(scp, check=True)),
            }
            times = in_turn(contenders, 7)
            speeds = (f"{size / 1e6 / statistics.median(times[each]):.0f} MB/s" for each in contenders)
            rows.append((title, *speeds, spread(ratios(times["scp"], times["put"]))))
    print_table(["Sent", "`put`", "scp", "`put` against scp"], rows)


def listing() -> None:
    from dlnb.workers.aws import tags
    from tests.support.cloud import serving

    with tempfile.TemporaryDirectory() as name, serving(Path(name)) as cloud:
        os.environ.update(cloud.env, DLNB_HOME=name, AWS_EC2_METADATA_DISABLED="true")
        ec2, rows = cloud.client("ec2"), []
        image = ec2.describe_images()["Images"][0]["ImageId"]
        for number in range(20):
            marks = [{"ResourceType": "instance", "Tags": tags.listed({tags.CLUSTER: f"cluster{number}"})}]
            ec2.run_instances(ImageId=image, MinCount=10, MaxCount=10, TagSpecifications=marks)
            if number in (0, 19):
                cloud.calls.clear()
                found, calls = dlnb.workers.clusters(), len(cloud.calls)
                times = in_turn({"ours": timed(dlnb.workers.clusters), "peer": timed(ec2.describe_instances)}, 5)
                rows.append((sum(map(len, found)), len(found), calls, spread(ratios(times["ours"], times["peer"]))))
    print_table(["Instances", "Clusters", "Calls to AWS", "Time against one DescribeInstances"], rows)


if __name__ == "__main__":
    run_parts([call, put, listing], "# Workers")
