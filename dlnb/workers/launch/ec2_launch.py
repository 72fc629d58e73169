"""Launches a cluster on EC2. Each step is recorded before it is taken, so an interrupted launch can resume."""

import contextlib
import secrets
import time
from dataclasses import asdict, replace
from functools import partial

from dlnb.core import files
from dlnb.core.errors import AlreadyExists, Error, Unusable
from dlnb.core.events import Noted
from dlnb.core.units import format_dollars, format_moment, format_span, plural
from dlnb.workers.aws import instance_states, network, preflight, regions, tags, user_data
from dlnb.workers.aws.account import Account, code_of
from dlnb.workers.aws.preflight import LaunchPlan
from dlnb.workers.aws.prices import Quote
from dlnb.workers.aws.provider import Ec2, account_of, may_be_unlisted
from dlnb.workers.aws.request import Request
from dlnb.workers.cluster import Cluster, cluster_of
from dlnb.workers.install.worker_setup import WorkerSetup
from dlnb.workers.launch import any_cluster, ec2_wait, recover
from dlnb.workers.protocol.events import Emit, Stage
from dlnb.workers.state import cluster_record, instance_list
from dlnb.workers.state.cluster_record import ClusterRecord, Ec2Record

_TRY_NEXT_ZONE = (
    "InsufficientInstanceCapacity",
    "Unsupported",
    "InsufficientFreeAddressesInSubnet",
    "SpotMaxPriceTooLow",
)


def launch(request: Request, setup: WorkerSetup, emit: Emit) -> Cluster:
    account = Account(request.profile, request.region)
    preflight.need_region(account)
    with any_cluster.name_lock(request.name, emit):
        record = cluster_record.named(request.name, strict=True)
        if record and (cluster := _reuse_existing(record, request, account, emit)):
            resume = partial(_renew, cluster) if record.ready else partial(_resume_launch, cluster, account)
            return any_cluster.finish_launch(cluster, setup, emit, partial(resume, request, emit))
        emit(Stage("Checking credentials, permission and quota"))
        limits = request.idle, request.max_time
        cloud = Ec2Record(account.profile, account.region, account.number, request.order, *limits, deadline=0)
        preflight.check_name(account, request.name)
        plan = preflight.plan_launch(account, request.order)
        preflight.check_permission(account, plan)
        preflight.check_quota(account, plan)
        quote = preflight.quote(account, plan, request.max_time)
        cloud.allow_from, cloud.hourly, cloud.user = request.allow_from, quote.hourly, user_data.login()
        inside = plan.subnets[0]["CidrBlock"].partition("/")[0] if request.order.private else None
        address = request.allow_from or network.own_address(inside)
        for other in cluster_record.every():
            if other.cloud and (other.cloud.deadline > time.time() or _may_be_stopped(other)):
                emit(Noted(f"{other.name} may be up as well, and billing. `%ec2 list` shows all.", warning=True))
        emit(Noted(_cost(quote, request)))
        regions.remember(account)
        cluster = cluster_of(ClusterRecord(request.name, "ec2", cloud=cloud))

        def start() -> None:
            _run(cluster._record, account, plan, quote, address, emit)
            ec2_wait.await_all(cluster, account, emit)
            recover.prepare(cluster._record, account)

        any_cluster.finish_launch(cluster, setup, emit, start)
        found = min(len(place.gpus) for place in cluster._record.places)
        if plan.kind.nvidia and found < plan.kind.gpus:
            words = f"A {plan.kind.name} has {plural(plan.kind.gpus, 'GPU')}, but a worker finds {found}"
            emit(Noted(f"{words}, so its image lacks the driver. Terminate it, and give another `image`.", True))
        return cluster


def _may_be_stopped(record: ClusterRecord) -> bool:
    with contextlib.suppress(Error):
        instances = instance_list.read(record).values()
        return any(each.state != "ended" and each.on_shutdown != "terminate" for each in instances)
    return True


def _cost(quote: Quote, request: Request) -> str:
    disk = "" if request.order.spot else f" {quote.while_stopped()}"
    if not (quote.hourly or quote.ceiling):
        return f"The cost is unknown: AWS gave no price.{disk}"
    most = f"at most {format_dollars(quote.ceiling)} in {format_span(request.max_time)}"
    return f"Cost: {format_dollars(quote.hourly)} an hour, and {most}, without {quote.without}.{disk}"


def _reuse_existing(record: ClusterRecord, request: Request, account: Account, emit: Emit) -> Cluster | None:
    """Returns the existing cluster with this name. If it has ended, removes its remains and returns None."""
    cloud = record.cloud
    if cloud is None:
        raise any_cluster.name_taken(record, f"{record.provider} workers")
    theirs, cluster = account_of(record), cluster_of(record)
    found = tags.instances(theirs, record.id)
    in_doubt = not found and may_be_unlisted(record)
    Ec2(record).terminate_empty(theirs, found, emit)
    living = [each for each in instance_states.observe(record, found).values() if each.state != "ended"]
    retired = [each for each in living if each.state == "stopped" or each.fetch_until]  # They run no more work.
    if not in_doubt and len(retired) == len(living) and all(each.empty for each in retired):
        if record.ready:
            fate = "had stopped, and holds no results" if retired else tags.why_off(found[0] if found else None)
            emit(Noted(f"The last {record.name} {fate}. This is a new one."))
        cluster._terminate(emit, fetch=False)
        return None
    if retired:
        raise AlreadyExists(
            f"A cluster named {record.name} has stopped, and may hold results that are nowhere else."
            f" `%ec2 terminate {record.name}` fetches them and ends it. Do that first, or give another `name`."
        )
    before = asdict(cloud.order) | {"region": cloud.region, "account": cloud.account}
    now = asdict(request.order) | {"region": account.region, "account": account.number}
    if different := [f"{name} {value}" for name, value in before.items() if now[name] != value]:
        raise any_cluster.name_taken(record, " and ".join(different))
    running = sum(map(tags.is_running, found))
    if found and running < cloud.order.count and (record.ready or running < len(found)):
        fate = tags.why_off(next((each for each in found if not tags.is_running(each)), None))
        fix = f"dlnb.workers.attach({record.name!r}) reaches what is left. Terminate it, and launch again."
        raise Unusable(f"{record.name} has {running} of its {cloud.order.count} instances: one {fate}. {fix}")
    if in_doubt and not _send(record, account):  # With the same token, AWS launches nothing twice.
        cluster._terminate(emit, fetch=False)
        return None
    return cluster


def _renew(cluster: Cluster, request: Request, emit: Emit) -> None:
    """Applies changed limits. Unchanged ones don't move the deadline, or rerunning a cell would extend it."""
    record, cloud = cluster._record, cluster._record.ec2
    request = replace(request, **{name: getattr(cloud, name) for name in request.defaulted})
    cluster._provider.reconnect(cluster._workers, request.allow_from, emit)
    if request.max_time != cloud.max_time:
        if record.created + request.max_time < time.time() + 600:
            ran = format_span(time.time() - record.created)
            raise Unusable(f"{record.name} has run for {ran}, so this `max_time` would end it now. Terminate it.")
        before, end = cloud.deadline, record.created + request.max_time
        if request.max_time > cloud.max_time:  # It may have been extended further.
            end = max(end, before)
        cluster._provider.set_deadline(cluster._workers, end, emit)
        moved = f" It was to end at {format_moment(before)}." * (cloud.deadline != before)
        emit(Noted(f"{record.name} now ends at {format_moment(end)} at the latest.{moved}", warning=end < before))
    if (cloud.idle, cloud.max_time) != (request.idle, request.max_time):
        cloud.idle, cloud.max_time = request.idle, request.max_time
        with contextlib.suppress(Error):  # The tags only inform other machines.
            recover.prepare(record, account_of(record))


def _resume_launch(cluster: Cluster, account: Account, request: Request, emit: Emit) -> None:
    emit(Noted(f"{cluster.name} was half launched. Its launch now continues."))
    cluster._provider.reconnect([], request.allow_from, emit)
    ec2_wait.await_all(cluster, account, emit)
    recover.prepare(cluster._record, account)
    _renew(cluster, request, emit)


def _run(record: ClusterRecord, account: Account, plan: LaunchPlan, quote: Quote, address: str, emit: Emit) -> None:
    cloud = record.ec2
    record.created = time.time()
    cloud.deadline = round(record.created + cloud.max_time)
    record.save()
    keys = user_data.key_pair(record.folder / "key")[1], user_data.key_pair(record.folder / "first-host-key")
    files.write_private(record.folder / "user-data", user_data.compose(cloud, *keys).encode())
    group = network.group_for(account, record, plan.subnets[0]["VpcId"])
    network.admit(account, group, address, each_other=cloud.order.count > 1)
    marks = {"Name": f"dlnb {record.name}", tags.CLUSTER: record.id, tags.NAME: record.name}
    marks |= {tags.DEADLINE: f"{cloud.deadline:.0f}", tags.HOURLY: f"{cloud.hourly:.6f}" if cloud.hourly else "unknown"}
    marks |= {tags.COUNT: str(cloud.order.count), tags.RESTARTS: "yes"}
    marks[tags.MONTHLY] = f"{quote.monthly:.6f}" if quote.monthly else "unknown"
    for subnet in plan.subnets:
        emit(Stage(f"Launching {cloud.order.count} {cloud.order.type} in {subnet['AvailabilityZone']}"))
        token = {"ClientToken": f"dlnb-{record.id}-{secrets.token_hex(8)}"}
        cloud.attempt = plan.parameters(subnet["SubnetId"], group["GroupId"], marks) | token
        record.save()
        if _send(record, account):
            return
    zones = ", ".join(subnet["AvailabilityZone"] for subnet in plan.subnets)
    fix = f"Try later, or {'without `spot`, or ' * cloud.order.spot}another type or region."
    raise Unusable(f"AWS has no capacity for {cloud.order.count} {cloud.order.type} in {zones}. {fix}")


def _send(record: ClusterRecord, account: Account) -> bool:
    """Sends the recorded RunInstances call. Returns False if its zone has no capacity."""
    parameters = (record.ec2.attempt or {}) | {"UserData": (record.folder / "user-data").read_text("utf-8")}
    try:
        network.retry_for_new_group(lambda: account.call("ec2", "RunInstances", **parameters))
    except Error as error:
        if code_of(error) not in _TRY_NEXT_ZONE:
            raise
        if not tags.instances(account, record.id):  # Otherwise botocore's first try worked, and its reply was lost.
            record.ec2.attempt = None
            return False
    return True
