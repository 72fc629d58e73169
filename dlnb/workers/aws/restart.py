"""Starts stopped instances again, so that their results can be fetched.

The guard gives such an instance a short deadline by itself, so it stops again even if this process dies.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from dlnb.core.errors import Error, Lost, TimedOut, Unusable
from dlnb.core.events import Noted
from dlnb.core.units import format_moment, format_span, plural
from dlnb.workers.agent.limits import GUARD_FOLDER
from dlnb.workers.aws import instance_states, tags
from dlnb.workers.aws.account import Account, code_of
from dlnb.workers.protocol.events import Emit, Moved, Stage
from dlnb.workers.state import instance_list
from dlnb.workers.state.cluster_record import ClusterRecord
from dlnb.workers.transport.parallel import Parallel, pauses
from dlnb.workers.transport.worker import Worker

PATIENCE = 900.0  # Seconds for an instance to stop, to start, or to answer.
_LAG = 30.0  # Seconds for which AWS may still list an instance as stopped after it was started.
_BOOT = 300.0  # Seconds that a boot and a fetch need at least.
# This script answers only while the guard runs. It renews fetch-until, which also keeps the agent from running jobs.
_HELLO = rf"""cd "${{DLNB_GUARD:-{GUARD_FOLDER}}}" && now=$(date +%s) && [ $((now - $(stat -c %Y alive))) -lt 10 ] && {{
echo $((now + {instance_states.FETCH_TIME})) > .fetch-until && mv -f .fetch-until fetch-until; printf '\000dlnb\000'; }}
"""


def start(
    record: ClusterRecord,
    account: Account,
    workers: Sequence[Worker],
    admit: Callable[[], Any],
    emit: Emit,
    before_login: Callable[[Worker], None] = lambda _: None,
) -> None:
    """Returns when all of `workers` answer. Some may be running already. `admit` opens SSH to this machine."""
    names = [worker.place.instance for worker in workers]
    _check_guards(record, workers)
    with instance_list.at_work(record):
        found = _await(record, account, names, lambda each: each["State"]["Name"] != "stopping", emit)
        if stopped := [each for each in found if tags.state(each) == "stopped"]:
            emit(Stage(f"Starting {plural(len(stopped), 'stopped worker')} to fetch results"))
        for each in stopped:
            _start(record, account, each)
        _await_addresses(record, account, names, emit)
        admit()
        _wait_for_ssh(record, account, workers, emit, before_login)
        instance_list.update(record, names, fetch_until=round(time.time() + instance_states.FETCH_TIME))
    if stopped:
        known = instance_list.read(record)
        until = format_span(instance_states.FETCH_TIME) if all(known[name].can_stop for name in names) else "a while"
        started = f"Started {plural(len(stopped), 'stopped worker')} of {record.name} for {until}, to fetch results"
        emit(Noted(f"{started}. Such a worker runs no work, and stops again if anything is left on it."))


def _check_guards(record: ClusterRecord, workers: Sequence[Worker]) -> None:
    known, deadline = instance_list.read(record), record.ec2.deadline
    for worker in workers:
        if worker.stopped and not known[worker.place.instance].can_stop and deadline < time.time() + _BOOT:
            raise Unusable(
                f"{worker.title} is stopped, and an earlier dlnb launched it. Its max_time ends at"
                f" {format_moment(deadline)}, so it would shut down as it boots. To read its disk, attach the volume to"
                " another instance in the EC2 console."
            )


def _await(
    record: ClusterRecord, account: Account, names: list[str], is_there: Callable[[dict[str, Any]], bool], emit: Emit
) -> list[dict[str, Any]]:
    """Waits until `is_there` holds for each instance that has not ended, and returns their descriptions."""
    for pause in pauses(PATIENCE):
        every = tags.instances(account, record.id)
        found = [each for each in every if each["InstanceId"] in names and tags.exists(each)]
        if all(map(is_there, found)):
            instance_states.observe(record, every)
            return found
        emit(Moved(0))  # Gives the listener a chance to cancel.
        time.sleep(pause)
    raise TimedOut(f"After {PATIENCE / 60:g} minutes, AWS is still stopping or starting {record.name}. Try again.")


def _start(record: ClusterRecord, account: Account, described: dict[str, Any]) -> None:
    name = described["InstanceId"]
    # An instance stopped from outside dlnb may be set to terminate, and its guard would then destroy the results.
    instance_list.update(record, [name], on_shutdown="unknown")
    instance_states.set_shutdown(account, name, "stop")
    instance_list.update(record, [name], on_shutdown="stop")
    try:
        account.call("ec2", "StartInstances", InstanceIds=[name])
    except Error as error:
        raise (_no_capacity(record, described) if "Insufficient" in code_of(error) else error) from None
    with instance_list.changing(record) as known:
        instance_states.note_start(known[name])


def _await_addresses(record: ClusterRecord, account: Account, names: list[str], emit: Emit) -> None:
    private, began = record.ec2.order.private, time.monotonic()

    def has_started(each: dict[str, Any]) -> bool:
        if tags.state(each) == "stopped" and time.monotonic() - began > _LAG:
            instance_states.observe(record, tags.instances(account, record.id))
            if "Insufficient" in each.get("StateReason", {}).get("Code", ""):
                raise _no_capacity(record, each)
            why = tags.why_off(each)
            raise Unusable(f"{each['InstanceId']} did not stay up: it {why}. It keeps its disk. Try again.")
        return each["State"]["Name"] == "running" and bool(tags.host(each, private))

    _await(record, account, names, has_started, emit)


def _no_capacity(record: ClusterRecord, described: dict[str, Any]) -> Unusable:
    name, zone = described["InstanceId"], described["Placement"]["AvailabilityZone"]
    small = "m6g.large" if described.get("Architecture") == "arm64" else "m5.large"
    flags = f"--region {record.ec2.region} --instance-id {name} --instance-type {small}"
    return Unusable(
        f"AWS has no capacity for a {described['InstanceType']} in {zone} now, so {name} of {record.name} can't start."
        " Its disk keeps the results. Try again later, or first change it to a common type, since fetching needs no"
        f" GPU: aws ec2 modify-instance-attribute {flags}"
    )


def _wait_for_ssh(
    record: ClusterRecord,
    account: Account,
    workers: Sequence[Worker],
    emit: Emit,
    before_login: Callable[[Worker], None],
) -> None:
    def greet(worker: Worker) -> None:
        before_login(worker)
        worker.start(["sh", "-c", _HELLO]).close()
        worker.lost = ""

    def check(worker: Worker, problem: str) -> None:
        instance = instance_states.observe(record, tags.instances(account, record.id))[worker.place.instance]
        if instance.state != "running":
            raise Lost(f"{worker.title} {instance.why} before it answered. {problem}")

    emit(Stage("Waiting for SSH"))
    for worker in workers:
        worker.close_connections()
    if silent := Parallel(workers, emit).until_all_answer(greet, check, PATIENCE):
        # A silent worker's guard may not be running either, and then nothing else would stop the instance.
        outcomes = " ".join(f"{problem} {_stop(worker, account)}" for worker, problem in silent.items())
        raise TimedOut(f"Gave up after {PATIENCE / 60:g} minutes. {outcomes} It keeps its disk, so you can try again.")


def _stop(worker: Worker, account: Account) -> str:
    with contextlib.suppress(Error):
        account.call("ec2", "StopInstances", InstanceIds=[worker.place.instance])
        return "It is stopped again."
    return "It could not be stopped again, so it may be billing. Stop it in the EC2 console."
