"""What a launch asks of AWS, and what is left when any call goes wrong. No instance boots here."""

import ast
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError, ReadTimeoutError

import dlnb
from dlnb.workers import view
from dlnb.workers.aws import bills, request, tags
from dlnb.workers.cluster import Cluster
from dlnb.workers.install import worker_setup
from dlnb.workers.launch import any_cluster, ec2_review, ec2_wait
from dlnb.workers.state import cluster_record, instance_list
from tests.support.cloud import ACCOUNT

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def without_ssh(cloud, monkeypatch):
    cloud.boots = False
    monkeypatch.setattr(ec2_wait, "_wait_for_ssh", lambda *args: None)
    monkeypatch.setattr(worker_setup, "set_up", lambda *args: None)
    monkeypatch.setattr(Cluster, "_fetch_everything", lambda *args: None)


def launch(**options):
    return dlnb.workers.ec2("g5.xlarge", **{"count": 2, "region": "eu-west-1"} | options)


class Killed(BaseException):
    pass


FAULTS = {
    "error": (False, lambda: ClientError({"Error": {"Code": "InternalError"}}, "")),
    "lost reply": (True, lambda: ReadTimeoutError(endpoint_url="")),
    "interrupt": (True, KeyboardInterrupt),
    "kill before": (False, Killed),
    "kill after": (True, Killed),
}


def with_fault(action, at, fault):
    """Returns whether `action` made as many calls as `at`."""
    (after, make), call, count = FAULTS[fault], BaseClient._make_api_call, 0

    def faulty(client, name, parameters):
        nonlocal count
        count += 1
        if count != at:
            return call(client, name, parameters)
        if after:
            try:
                call(client, name, parameters)
            finally:
                raise make()
        raise make()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BaseClient, "_make_api_call", faulty)
        if make is Killed:
            patch.setattr(any_cluster, "_undo", lambda *args: None)
        try:
            action()
        except (dlnb.Error, KeyboardInterrupt, Killed):
            assert count >= at
    dlnb.workers.cluster._open.clear()  # As in a new kernel.
    return count >= at


def owners(cloud):
    return {
        tag["value"]
        for each in cloud.instances() + cloud.groups()
        for tag in each.get_tags()
        if tag["key"] == tags.CLUSTER
    }


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_call_of_a_launch_leaves_nothing_unlisted_and_a_retry_doubles_nothing(cloud, fault):
    at = 0
    cloud.refuse = refuse = lambda action, form: action == "RunInstances" and not form.get("DryRun") and full(form)
    first_zone = min(
        cloud.client("ec2", "eu-west-1").describe_subnets()["Subnets"], key=lambda each: each["AvailabilityZone"]
    )

    def full(form):
        return form["NetworkInterface.1.SubnetId"] == first_zone["SubnetId"] and "InsufficientInstanceCapacity"

    while with_fault(launch, at := at + 1, fault):
        if cloud.instances() or cloud.groups() or cluster_record.every():
            # Only a kill leaves something, unless the call was one that a launch can do without.
            assert fault.startswith("kill") or cluster_record.every()[0].ready
            assert {each._record.id for each in dlnb.workers.clusters()} >= owners(cloud)
            cluster = launch()
            assert (len(cloud.instances()), len(cloud.groups()), owners(cloud)) == (2, 1, {cluster._record.id})
            assert len(cloud.instances(living=False)) == 2
            cluster.terminate()
        assert not (cloud.instances() or cloud.groups() or cluster_record.every())
        cloud.reset()
        cloud.boots, cloud.refuse = False, refuse
    assert at > 15


def test_a_fault_at_any_call_of_terminate_keeps_the_record_for_the_next_try(cloud):
    at = 0
    while with_fault(launch().terminate, at := at + 1, "lost reply"):
        assert cluster_record.every()
        dlnb.workers.launch.find_clusters.named("g5-xlarge-x2", dlnb.workers.protocol.events.ignore).terminate()
        assert not (cloud.instances() or cloud.groups() or cluster_record.every())
    assert at > 5


def test_a_real_kill_and_a_listing_that_lags_double_nothing(cloud, monkeypatch):
    program = "import dlnb; dlnb.workers.ec2('g5.xlarge', 2, region='eu-west-1')"
    cloud.refuse = lambda action, form: "UserData" in form and (process.kill() or process.wait()) and None
    process = subprocess.Popen([sys.executable, "-c", program])
    assert process.wait() == -9
    cloud.refuse = lambda action, form: None
    assert "half launched" in repr(dlnb.workers.clusters()) and len(cloud.instances()) == 2
    with pytest.raises(dlnb.Error, match="half launched. Run the line"):
        dlnb.workers.attach("g5-xlarge-x2").run(print)
    listed, lag = tags.instances, [[]]
    monkeypatch.setattr(tags, "instances", lambda *args: lag.pop() if lag else listed(*args))
    cloud.calls.clear()
    assert launch()._record.ready and "RunInstances" in cloud.calls and len(cloud.instances(living=False)) == 2


def test_two_launches_at_once_get_one_cluster(cloud):
    other = threading.Thread(target=launch)
    other.start()
    launch()
    other.join()
    assert len(cloud.instances(living=False)) == 2


def test_without_its_keys_a_cluster_is_found_by_its_tags_and_terminated_only_without_fetch(cloud):
    shutil.rmtree(launch()._record.folder)
    dlnb.workers.cluster._open.clear()
    (found,) = dlnb.workers.clusters()
    assert "2 \N{MULTIPLICATION SIGN} g5.xlarge in eu-west-1, up, from elsewhere, $2.04 an hour" in repr(found)
    with pytest.raises(dlnb.Error, match="no SSH keys on this machine"):
        found.run(print)
    with pytest.raises(FileExistsError, match=f"is up in eu-west-1.*terminate {found._record.id} with `fetch=False`"):
        launch()
    asked = request.of({"type": "g5.xlarge", "count": 2, "region": "eu-west-1", "idle": "5m", "max_time": "1h"})
    assert [name for passed, name, _ in ec2_review.review(asked).checks if passed is False] == ["Name"]

    for instance in cloud.instances():
        cloud.stop(instance)
    assert "stopped, from elsewhere, $16.00 a month" in repr(dlnb.workers.clusters()[0])
    assert [(bill.stopped, bill.has_keys) for bill in bills.current()] == [(2, False)]
    with pytest.raises(FileExistsError, match="is stopped in eu-west-1"):
        launch()
    with pytest.raises(dlnb.Error, match="`fetch=False`"):
        found.terminate()
    assert cloud.states() == ["stopped", "stopped"] and len(cloud.launches) == 1
    found.terminate(fetch=False)
    assert not (cloud.instances() or cloud.groups())


@pytest.mark.parametrize("has_keys", [True, False])
def test_the_hourly_price_counts_only_the_workers_that_run(cloud, has_keys):
    cluster = launch(count=3)
    cluster._record.created -= 3600
    cluster._record.save()
    cloud.end(cloud.instances()[2], "Client.InstanceInitiatedShutdown")
    each = 1.006 + 100 * 0.08 / 730 + 0.005
    if not has_keys:
        shutil.rmtree(cluster._record.folder)
        cloud.instances(living=False)[2].ec2_backend.tags.pop(cloud.instances(living=False)[2].id)  # Long ago.
        dlnb.workers.cluster._open.clear()
    listed = dlnb.workers.clusters()
    condition = listed[0]._status(ask=False)
    for shown in (repr(listed), listed._repr_html_(), repr(listed[0]), view.page(condition)):
        assert f"${2 * each:.2f}" in shown
    assert [bill.hourly for bill in bills.current()] == [pytest.approx(2 * each)]
    if has_keys:  # What the third has cost stays as it is.
        with mock.patch("time.time", return_value=time.time() + 3600):
            assert condition.spent == pytest.approx(5 * each, rel=0.05)
        cloud.refuse = lambda action, form: "RequestExpired"
        assert [(bill.workers, bool(bill.doubt)) for bill in bills.current()] == [(2, True)]


def test_a_stopped_cluster_is_kept_unless_it_is_known_to_hold_nothing(cloud):
    kept, empty = launch(name="kept"), launch(name="empty")
    with instance_list.changing(kept._record) as known:
        for each in known.values():
            each.empty, each.on_shutdown = False, "stop"
    kept._record.cloud.deadline = time.time() - 1
    kept._record.save()
    for instance in cloud.instances():
        cloud.stop(instance, "Client.InstanceInitiatedShutdown")
    cloud.refuse = lambda action, form: "RequestExpired"
    assert [(bill.name, bill.workers, bill.monthly) for bill in bills.current()] == [("kept", 0, 16), ("empty", 2, 0)]
    cloud.refuse = lambda action, form: None
    assert dlnb.workers.clusters() == [kept] and not empty._record.exists_here
    cloud.refuse = lambda action, form: "RequestExpired"
    with pytest.raises(PermissionError, match="(?s)aws sso login.*is stopped, and only AWS can start it"):
        dlnb.workers.attach("kept")
    cloud.refuse = lambda action, form: None
    (kept._record.folder / "instances.json").unlink()
    assert dlnb.workers.clusters() == [kept] and cloud.states() == ["stopped"] * 2 + ["terminated"] * 2


def test_a_listing_makes_no_call_for_each_instance_and_hides_no_region_that_fails(cloud, capsys):
    cloud.quota, counts = 1000, []
    for name, count in [("few", 1), ("many", 20)]:
        launch(name=name, count=count, region="us-east-1")
        cloud.calls.clear()
        assert len(dlnb.workers.clusters()) == len(counts) + 1
        counts.append(len(cloud.calls))
    assert counts == [3, 3]
    cloud.refuse = lambda action, form: action == "DescribeInstances" and "RequestExpired"
    assert repr(dlnb.workers.clusters()).count("unknown") == 2
    assert "us-east-1 could not be asked, so something may be billing there. Your AWS login" in capsys.readouterr().err


def test_under_another_account_a_cluster_is_not_taken_for_gone(cloud):
    cluster = launch()
    cluster._record.cloud.account = "999999999999"
    cluster._record.save()
    for action in (cluster.terminate, launch):
        with pytest.raises(PermissionError, match=f"account 999999999999, and you are logged in to {ACCOUNT}"):
            action()
    assert cluster._record.exists_here and len(cloud.instances()) == 2


def test_a_cluster_that_has_ended_is_launched_anew_and_one_that_has_lost_a_worker_is_not(cloud):
    first = launch()
    cloud.end(cloud.instances()[0], "Server.SpotInstanceTermination")
    with pytest.raises(dlnb.Error, match="has 1 of its 2 instances: one was a spot instance, and AWS took it back"):
        launch()
    cloud.end(cloud.instances()[0], "Client.InstanceInitiatedShutdown")
    assert owners(cloud) != {launch()._record.id} == owners(cloud) and not first._record.exists_here


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("InsufficientInstanceCapacity", "no capacity for 2 g5.xlarge in eu-west-1a, eu-west-1b"),
        ("VcpuLimitExceeded", "Service Quotas console"),
        ("UnauthorizedOperation", "doesn't let you call ec2:RunInstances"),
        ("RequestExpired", "aws sso login"),
        ("PendingVerification", "still verifying"),
    ],
)
def test_a_refusal_gets_its_cause_and_fix(cloud, code, words):
    cloud.refuse = lambda action, form: "UserData" in form and code
    with pytest.raises(dlnb.Error, match=words):
        launch()
    assert not (cloud.groups() or cluster_record.every())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"count": 17}, "needs 68 vCPUs.* is 64.*--quota-code L-DB2E81BA --desired-value 68"),
        ({"count": 0}, "whole number"),
        ({"idle": 30}, "with its unit"),
        ({"max_time": "8 hurs"}, "not a duration"),
        ({"disk": 1}, "image alone takes"),
        ({"image": "ami-0123"}, "has no image"),
        ({"subnet": "subnet-0123"}, "has no subnet"),
        ({"allow_from": "0.0.0.0/0"}, "much of the internet"),
        ({"profile": "absent"}, "no AWS profile absent"),
        ({"name": "../x"}, "letters, digits"),
        ({"env": {"TOKEN": None}}, "NoneType for TOKEN"),
    ],
)
def test_bad_arguments_make_nothing(cloud, options, words):
    with pytest.raises(dlnb.Error, match=words):
        launch(**options)
    assert "CreateSecurityGroup" not in cloud.calls and not cluster_record.every()


def test_no_such_type_no_default_vpc_no_price_and_no_credentials(cloud, monkeypatch, capsys):
    with pytest.raises(ValueError, match=r"Did you mean g5.xlarge\?"):
        dlnb.workers.ec2("g5.xlarg")
    ec2 = cloud.client("ec2", "us-west-2")
    for subnet in ec2.describe_subnets()["Subnets"]:
        ec2.delete_subnet(SubnetId=subnet["SubnetId"])
    with pytest.raises(dlnb.Error, match="aws ec2 create-default-vpc --region us-west-2"):
        launch(region="us-west-2")
    cloud.refuse = lambda action, form: action in ("GetProducts", "GetServiceQuota") and "AccessDeniedException"
    launch()
    assert "cost is unknown" in capsys.readouterr().err and "$" not in repr(dlnb.workers.clusters())
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(PermissionError, match=r"aws configure.*dlnb.workers.local"):
        launch(name="other")


def test_the_policy_in_the_manual_allows_just_the_calls_that_are_made():
    made = set()
    for path in (ROOT / "dlnb/workers").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("call", "every"):
                words = [each.value for each in node.args[:2] if isinstance(each, ast.Constant)]
                made |= {":".join(words).replace("service-quotas", "servicequotas")} if len(words) == 2 else set()
    # This needs no permission, and S3's depend on the bucket.
    made -= {"sts:GetCallerIdentity", "s3:HeadBucket", "s3:ListObjectsV2", "s3:GetObject"}
    policy = json.loads(re.search(r"```json\n(.*?)```", (ROOT / "docs/ec2.md").read_text("utf-8"), re.S)[1])
    assert {action for statement in policy["Statement"] for action in statement["Action"]} == made
    for statement in policy["Statement"]:
        if {"ec2:TerminateInstances", "ec2:DeleteSecurityGroup"} & set(statement["Action"]):
            assert statement["Condition"] == {"Null": {f"aws:ResourceTag/{tags.CLUSTER}": "false"}}


def test_the_first_formats_open_and_a_newer_or_damaged_record_stops_a_launch(cloud):
    shutil.copytree(ROOT / "tests/samples/clusters-v1", cluster_record.root())
    (record,) = cluster_record.every()
    path = record.folder / "cluster.json"
    before = json.loads(path.read_text())
    assert (record.name, record.cloud.order.type, len(record.places)) == ("g5-xlarge-x2", "g5.xlarge", 2)
    record.save()
    assert json.loads(path.read_text()) == before
    assert dlnb.workers.aws.regions.used() == [(None, "us-east-1")]
    assert instance_list.read(record)[record.places[0].instance] == instance_list.Instance(can_stop=False, empty=False)
    shutil.copy(ROOT / "tests/samples/instances-v1/instances.json", record.folder)
    assert [
        (each.state, each.on_shutdown, each.empty, each.monthly) for each in instance_list.read(record).values()
    ] == [
        ("stopped", "stop", False, 8.0),
        ("running", "terminate", True, 8.0),
    ]
    for content, words in [(json.dumps(before | {"version": 2}), "Upgrade dlnb"), ("{", "is damaged")]:
        path.write_text(content)
        with pytest.raises(ValueError, match=words):
            launch()
    assert not cloud.instances() and path.exists()
