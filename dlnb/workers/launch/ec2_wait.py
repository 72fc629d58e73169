"""Waits until each new instance answers over SSH, has its guard running, and has given its own host key."""

import re
import time
from contextlib import closing, suppress
from typing import Any

from dlnb.core import files
from dlnb.core.errors import Lost, TimedOut, Unusable
from dlnb.workers.agent.limits import GUARD_FOLDER
from dlnb.workers.aws import instance_states, tags
from dlnb.workers.aws.account import Account
from dlnb.workers.cluster import Cluster
from dlnb.workers.protocol.events import Emit, Logged, Moved, Stage
from dlnb.workers.state.cluster_record import WorkerRecord
from dlnb.workers.transport import ssh_command
from dlnb.workers.transport.parallel import Parallel, pauses
from dlnb.workers.transport.worker import Worker

PATIENCE = 900.0  # Seconds. Metal and the largest GPU types take over ten minutes to boot.
# This script prints the host key only once the guard runs, and marks the instance as busy meanwhile.
_HELLO = rf"""cd "${{DLNB_GUARD:-{GUARD_FOLDER}}}" && touch busy && test -e alive && key=$(cat host_key.pub) &&
printf '\000dlnb\000%-300s' "$key"
"""


def await_all(cluster: Cluster, account: Account, emit: Emit) -> None:
    record = cluster._record
    emit(Stage("Waiting for the instances to start"))
    known = {place.instance: place for place in record.places}
    addresses = _addresses(cluster, account, emit)
    record.places = [known.get(name) or WorkerRecord(host, name) for name, host in addresses.items()]
    record.save()
    _wait_for_ssh(cluster, account, emit)
    for name in ("first-host-key", "first-host-key.pub", "user-data"):
        (record.folder / name).unlink(missing_ok=True)


def _running(cluster: Cluster, account: Account, ssh_error: str = "") -> list[dict[str, Any]]:
    for each in (found := tags.instances(account, cluster._record.id)):
        if not tags.is_running(each):
            raise Unusable(f"{each['InstanceId']} {tags.why_off(each)} before it was set up. {ssh_error}".strip())
    return found


def _addresses(cluster: Cluster, account: Account, emit: Emit) -> dict[str, str]:
    cloud = cluster._record.ec2
    for pause in pauses(PATIENCE):
        found = _running(cluster, account)
        found.sort(key=lambda each: (each.get("AmiLaunchIndex", 0), each["InstanceId"]))
        addresses = {each["InstanceId"]: tags.host(each, cloud.order.private) for each in found}
        if len(found) > cloud.order.count:
            raise Unusable(f"AWS started {len(found)} instances in place of {cloud.order.count}.")
        if len(found) == cloud.order.count and all(addresses.values()):
            instance_states.observe(cluster._record, found)
            return addresses
        emit(Moved(0))  # Gives the listener a chance to cancel.
        time.sleep(pause)
    raise TimedOut(f"The instances had no addresses after {PATIENCE / 60:g} minutes.")


def _wait_for_ssh(cluster: Cluster, account: Account, emit: Emit) -> None:
    record, parallel, announced = cluster._record, Parallel(cluster._workers, emit), set()

    def greet(worker: Worker) -> None:
        instance = worker.place.instance
        if not (pinned := record.folder / f"{instance}.host").exists():
            files.write_private(pinned, f"{instance} {(record.folder / 'first-host-key.pub').read_text()}".encode())
        if not ssh_command.has_own_host_key(record, instance):
            files.write_private(pinned, f"{instance} {_hello(worker)}\n".encode())
        _hello(worker)
        if instance not in announced:
            announced.add(instance)
            parallel.emit(Logged(worker.index, f"{instance} is up at {worker.place.host}, and guarded."))

    emit(Stage("Waiting for SSH"))
    if silent := parallel.until_all_answer(greet, lambda _, error: _running(cluster, account, error), PATIENCE):
        causes = "SSH must be able to leave this network from `allow_from`, and an `image` needs cloud-init and systemd"
        raise TimedOut(f"Gave up after {PATIENCE / 60:g} minutes. {next(iter(silent.values()))} {causes}.")


def _hello(worker: Worker) -> str:
    key = ""
    with closing(worker.start(["sh", "-c", _HELLO])) as link, suppress(OSError, EOFError):
        key = link.wire.read(300).decode(errors="replace").strip()
    if not re.fullmatch(r"ecdsa-sha2-nistp256 [A-Za-z0-9+/=]+", key):
        raise Lost(f"{worker.title} gave no host key.")
    return key
