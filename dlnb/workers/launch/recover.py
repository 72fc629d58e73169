"""Gets an EC2 cluster back on a machine that lacks its record and keys, as a recycled Colab runtime does."""

import contextlib
import json
import re
import shlex
from contextlib import closing
from dataclasses import asdict
from typing import Any

from dlnb.core import files
from dlnb.core.errors import Error, Lost, TimedOut, Unusable
from dlnb.core.events import Noted
from dlnb.workers.aws import instance_states, restart, tags, user_data
from dlnb.workers.aws.account import Account, code_of
from dlnb.workers.aws.provider import Ec2, account_of
from dlnb.workers.cluster import Cluster
from dlnb.workers.install import worker_setup
from dlnb.workers.launch import any_cluster
from dlnb.workers.protocol.events import Emit, Stage
from dlnb.workers.results import fetch_results
from dlnb.workers.state import instance_list
from dlnb.workers.state.cluster_record import ClusterRecord, InstanceSpec, WorkerRecord
from dlnb.workers.transport import ssh_command
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker

PATIENCE = 120.0  # Seconds for a running instance to take the new key.
_ACCESS = re.compile(r"(\d{1,4}) (public|private) (\d+) ([a-z_][\w.-]*) (ecdsa-sha2-nistp256 [A-Za-z0-9+/=]+)")
_NOT_YET = ("EC2InstanceStateInvalidException", "EC2InstanceUnavailableException", "ThrottlingException")
_WIDTH = 8000  # Characters of the answer, which has a fixed length.
# Instance Connect admits a key for a minute, so this keeps it. It answers with the worker's settings.
_HELLO = r"""umask 077 && mkdir -p ~/.ssh && touch ~/.ssh/authorized_keys &&
{{ grep -qxF {key} ~/.ssh/authorized_keys || printf '\n%s\n' {key} >> ~/.ssh/authorized_keys; }} &&
settings=$(cat "${{DLNB_HOME:-$HOME/.local/state/dlnb}}/workers/"{folder}/worker.json) &&
printf '\000dlnb\000%-{width}s' "$settings"
"""


def prepare(record: ClusterRecord, account: Account) -> None:
    """Tags each instance with what another machine needs to log in. None of it is secret."""
    cloud = record.ec2
    given = asdict(cloud.order) | {"max_time": cloud.max_time}
    arguments = {tag: str(given[name]) for name, tag in tags.ARGUMENTS.items() if given[name] is not None}
    for index, place in enumerate(record.places):
        if not ssh_command.has_own_host_key(record, place.instance):  # The first key is in the user data, and no proof.
            continue
        host_key = (record.folder / f"{place.instance}.host").read_text().partition(" ")[2].strip()
        value = f"{index} {'private' if cloud.order.private else 'public'} {cloud.idle:.0f} {cloud.user} {host_key}"
        marks = tags.listed(arguments | {tags.ACCESS: value})
        with contextlib.suppress(Error):  # The cluster works without it.
            account.call("ec2", "CreateTags", Resources=[place.instance], Tags=marks)


def take_over(cluster: Cluster, emit: Emit) -> None:
    """If it fails, nothing stays on this machine, and the cluster keeps all that it holds."""
    record, account = cluster._record, account_of(cluster._record)
    with any_cluster.name_lock(record.name, emit):
        if record.exists_here:
            return record.refresh()
        found = [each for each in tags.instances(account, record.id) if tags.exists(each)]
        try:
            _write_record(cluster, found)
            names = [each["InstanceId"] for each in found]
            account.call("ec2", "CreateTags", Resources=names, Tags=tags.listed({tags.SHARED: "yes"}))
            _log_in(cluster, account, emit)
        except BaseException:
            record.remove()
            record.ready = False
            raise
    return emit(Noted(f"{record.name} was launched from another machine. This machine now has a key of its own."))


def _write_record(cluster: Cluster, found: list[dict[str, Any]]) -> None:
    record, cloud = cluster._record, cluster._record.ec2
    parsed = [(_ACCESS.fullmatch(tags.of(each).get(tags.ACCESS, "")), each) for each in found]
    by_index = {int(access[1]): (access, each) for access, each in parsed if access}
    if not found or len(by_index) < len(found):
        raise Unusable(
            f"{record.name} can't be opened here: it is half launched, or an earlier dlnb launched it. Use it from the "
            "machine that launched it. With `fetch=False` it is terminated from here, and unfetched results are lost."
        )
    first, described = next(iter(by_index.values()))
    given = {name: tags.of(described).get(tag) for name, tag in tags.ARGUMENTS.items()}
    max_time, disk = tags.number(given.pop("max_time")), tags.number(given.pop("disk"))
    private, count = first[2] == "private", max(cloud.order.count, max(by_index) + 1)
    cloud.order = InstanceSpec(
        cloud.order.type, count, cloud.order.spot, int(disk or 0) or None, private=private, **given
    )
    cloud.idle, cloud.user = float(first[3]), first[4]
    cloud.max_time = max_time or max(600, cloud.deadline - record.created)
    # A worker that has ended keeps its place, since the others' results are filed by their index.
    record.places = [WorkerRecord(instance=f"ended-{index}") for index in range(count)]
    for index, (_, each) in by_index.items():
        record.places[index] = WorkerRecord(tags.host(each, private), each["InstanceId"])
    record.ready, cluster._known = True, []
    record.save()
    user_data.key_pair(record.folder / "key")
    for access, each in by_index.values():
        name = each["InstanceId"]
        files.write_private(record.folder / f"{name}.host", f"{name} {access[5]}\n".encode())
    instance_states.observe(record, found)
    instance_list.update(record, [each["InstanceId"] for each in found], on_shutdown="unknown")
    for worker in cluster._workers:
        fetch_results.mark_files(worker)  # Only the worker knows what it holds.


def _log_in(cluster: Cluster, account: Account, emit: Emit) -> None:
    record, provider = cluster._record, cluster._provider
    assert isinstance(provider, Ec2)
    key = (record.folder / "key.pub").read_text().strip()

    def greet(worker: Worker) -> None:
        who = {"InstanceId": worker.place.instance, "InstanceOSUser": record.ec2.user}
        try:
            account.call("ec2-instance-connect", "SendSSHPublicKey", SSHPublicKey=key, **who)
        except Error as error:
            raise (Lost(str(error)) if code_of(error) in _NOT_YET else error) from None
        script = _HELLO.format(key=shlex.quote(key), folder=shlex.quote(f"{record.id}-{worker.index}"), width=_WIDTH)
        with closing(worker.start(["sh", "-c", script])) as link:
            settings = json.loads(link.wire.read(_WIDTH))
        worker.place.python, record.minor, worker.lost = settings["python"], settings["minor"], ""

    provider.reconnect([], None, emit)
    provider.mark_states(cluster._workers)
    living = [worker for worker in cluster._workers if not worker.gone]
    if stopped := [worker for worker in living if worker.stopped]:
        restart.start(record, account, stopped, lambda: provider.reconnect([], None, emit), emit, greet)
        provider.mark_states(cluster._workers, instance_list.read(record))
    emit(Stage(f"Logging in to {record.name} through EC2 Instance Connect"))
    if silent := Parallel(living, emit).until_all_answer(greet, lambda *_: None, PATIENCE):
        raise TimedOut(f"{next(iter(silent.values()))} An `image` needs the package ec2-instance-connect for this.")
    Parallel(living, emit).all(lambda worker: worker_setup.set_up(worker, None, emit))
    record.save()
