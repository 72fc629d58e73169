"""Waits until each new instance answers over SSH, has its guard running, and has given its own host key."""

import re
import time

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
    emit(Stage("Waiting for SSH"))
    parallel = Parallel(cluster._workers, emit)
    waiting = {worker.index for worker in cluster._workers}
    parallel.all(lambda worker: _wait_for_ssh(worker, account, parallel, waiting))
    for name in ("first-host-key", "first-host-key.pub", "user-data"):
        (record.folder / name).unlink(missing_ok=True)


def _addresses(cluster: Cluster, account: Account, emit: Emit) -> dict[str, str]:
    cloud = cluster._record.ec2
    for pause in pauses(PATIENCE):
        found = tags.instances(account, cluster._record.id)
        for instance in found:
            if not tags.is_running(instance):
                raise Unusable(f"{instance['InstanceId']} {tags.why_off(instance)} before it was set up.")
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


def _wait_for_ssh(worker: Worker, account: Account, parallel: Parallel, waiting: set[int]) -> None:
    """Keeps connecting until all workers have answered, since an instance that is left alone counts as idle."""
    record, instance = worker.record, worker.place.instance
    pinned, problem, asked = record.folder / f"{instance}.host", "", time.monotonic()
    if not pinned.exists():
        files.write_private(pinned, f"{instance} {(record.folder / 'first-host-key.pub').read_text()}".encode())
    try:
        for pause in pauses(PATIENCE):
            settled = ssh_command.has_own_host_key(record, instance)
            try:
                key = _hello(worker)
            except Lost as error:
                problem = str(error)
            else:
                if not settled:
                    files.write_private(pinned, f"{instance} {key}\n".encode())
                    continue
                if worker.index in waiting:
                    parallel.emit(Logged(worker.index, f"{instance} is up at {worker.place.host}, and guarded."))
                    waiting.discard(worker.index)
            if time.monotonic() - asked > 30 and worker.index in waiting:
                asked, found = time.monotonic(), tags.instances(account, record.id)
                for each in found:
                    if not tags.is_running(each):
                        raise Unusable(f"{each['InstanceId']} {tags.why_off(each)} before it was set up. {problem}")
            if not waiting or parallel.stopping.wait(pause) or not waiting:
                return
        if worker.index in waiting:
            causes = "SSH must be able to leave this network from `allow_from`. An `image` needs cloud-init and systemd"
            raise TimedOut(f"{problem} That is after {PATIENCE / 60:g} minutes. {causes}.")
    except BaseException:
        parallel.stopping.set()
        raise


def _hello(worker: Worker) -> str:
    link = worker.start(["sh", "-c", _HELLO])
    try:
        key = link.wire.read(300).decode(errors="replace").strip()
    except (OSError, EOFError):
        key = ""
    finally:
        link.close()
    if not re.fullmatch(r"ecdsa-sha2-nistp256 [A-Za-z0-9+/=]+", key):
        raise Lost(f"{worker.title} gave no host key.")
    return key
