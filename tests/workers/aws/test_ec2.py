"""Clusters on a fake AWS, whose instances run their real user data and a real sshd."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import jsonschema
import pytest
import yaml

import dlnb
from tests.support.cloud import KEY_ID, ticks
from tests.support.waiting import until

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.usefixtures("cloud")


def test_a_launch_is_locked_down_is_used_again_and_leaves_nothing(cloud, capsys):
    ec2 = cloud.client("ec2")
    image = ec2.describe_images()["Images"][0]["ImageId"]
    stranger = ec2.run_instances(ImageId=image, MinCount=1, MaxCount=1)["Instances"][0]["InstanceId"]
    line = {"count": 2, "max_time": "2h", "env": {"HF_TOKEN": "hf_secret_" + "value"}}
    cluster = dlnb.workers.ec2("g5.xlarge", **line)
    # Two instances, 100 GB and an address for each.
    hourly = 2 * (1.006 + 100 * 0.08 / 730 + 0.005)
    assert f"${hourly:.2f} an hour, and at most ${2 * hourly:.2f} in 2 h" in capsys.readouterr().err
    assert cluster.run(lambda: os.environ["RANK"]) == ["0", "1"]

    form, _ = cloud.launches[-1]
    assert form["MetadataOptions.HttpTokens"] == "required" and form["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert form["BlockDeviceMapping.1.Ebs.Encrypted"] == form["BlockDeviceMapping.1.Ebs.DeleteOnTermination"] == "true"

    def rules():
        (group,) = ec2.describe_security_groups(GroupIds=[each.id for each in cloud.groups()])["SecurityGroups"]
        own = [pair["GroupId"] == group["GroupId"] for r in group["IpPermissions"] for pair in r["UserIdGroupPairs"]]
        return own, [
            (r["FromPort"], r["ToPort"], each["CidrIp"]) for r in group["IpPermissions"] for each in r["IpRanges"]
        ]

    assert rules() == ([True], [(22, 22, "203.0.113.7/32")])
    folder = cluster._record.folder
    assert {oct(path.stat().st_mode & 0o077) for path in [folder, *folder.iterdir()]} == {"0o0"}
    kept = form["UserData"] + "".join(path.read_text() for path in folder.iterdir())
    assert not any(secret in kept for secret in (KEY_ID, "not-a-real-secret", line["env"]["HF_TOKEN"]))
    # The host key in user data, which others can read, is trusted no longer.
    for place in cluster._record.places:
        own = (cloud.machines[place.instance].root / "etc/ssh/ssh_host_ecdsa_key.pub").read_text()
        assert (folder / f"{place.instance}.host").read_text().split() == [place.instance, *own.split()]

    deadline, cloud.address = (cloud.guard(cluster) / "deadline").read_text(), "203.0.113.99"
    assert dlnb.workers.ec2("g5.xlarge", **line, idle="10m") is cluster and len(cloud.instances()) == 3
    assert rules() == ([True], [(22, 22, "203.0.113.99/32")])
    assert [(cloud.guard(cluster) / name).read_text() for name in ("deadline", "idle")] == [deadline, "600\n"]
    cluster._extend("1h", print)
    assert [int((cloud.guard(cluster, n) / "deadline").read_text()) for n in (0, 1)] == [int(deadline) + 3600] * 2
    for max_time, hours, moved in [("150m", 1, False), ("5h", 3, True), ("4h", 2, True)]:  # Longer is never earlier.
        capsys.readouterr()
        assert dlnb.workers.ec2("g5.xlarge", **line | {"max_time": max_time}) is cluster
        ends = [int((cloud.guard(cluster, n) / "deadline").read_text()) for n in (0, 1)]
        said = capsys.readouterr().err
        assert ends == [int(deadline) + hours * 3600] * 2 and "now ends at" in said and ("was to end" in said) == moved
    with pytest.raises(FileExistsError, match="is up, with disk None"):
        dlnb.workers.ec2("g5.xlarge", 2, disk="200GB")

    first, second = (folder / f"{place.instance}.host" for place in cluster._record.places)
    first.write_text(second.read_text().replace(second.stem, first.stem))
    cluster._workers[0].close_connections()
    with pytest.raises(ConnectionError, match="HOST IDENTIFICATION HAS CHANGED"):
        cluster.run(print)
    cluster.terminate()
    assert [each.id for each in cloud.instances()] == [stranger] and not cloud.groups() and not folder.exists()
    assert dlnb.workers.clusters() == []


def test_the_user_data_fits_cloud_inits_schema_and_its_guard_needs_no_agent(cloud, tmp_path):
    from dlnb.workers.aws import user_data
    from dlnb.workers.state.cluster_record import Ec2Record, InstanceSpec
    from tests.support import cloud as fake
    from tests.support import sshd

    def compose(idle, seconds):
        limits = Ec2Record(
            None, "", "", InstanceSpec("m5.large"), idle, 0, time.time() + seconds, user=user_data.login()
        )
        keys = user_data.key_pair(tmp_path / "key")
        return user_data.compose(limits, keys[1], keys)

    cases = {"idle": (2, 900), "late": (900, 2), "damaged": (900, 2), "no-systemd": (900, 900), "fine": (900, 900)}
    machines = {name: sshd.Machine(tmp_path / name, "", 0) for name in cases}
    folders = {name: machine.root / "var/lib/dlnb" for name, machine in machines.items()}
    try:
        for name, limits in cases.items():
            (folders[name] / "holds").mkdir(parents=True)
            for file in {"late": ["holds/1"], "damaged": ["deadline", "idle"], "no-systemd": ["no-systemd"]}.get(
                name, ()
            ):
                (folders[name] / file).write_text("9x")
            fake.boot(machines[name], compose(*limits))
        until(lambda: all((folders[name] / "off").exists() for name in cases if name != "fine"))
        assert not (folders["fine"] / "off").exists()
        for name in ("idle", "late", "fine"):
            machines[name].power_off()
            fake.boot_again(machines[name])
        for name in ("idle", "late", "fine"):  # A mere reboot changes nothing. After a shutdown it runs only to fetch.
            ticks(folders[name], 1)
            assert (folders[name] / "fetch-until").exists() == (name != "fine") and not (folders[name] / "off").exists()
    finally:
        for machine in machines.values():
            machine.power_off()

    folders = [ROOT / ".venv/cloud-init", Path("/")]
    name = "usr/lib/python3/dist-packages/cloudinit/config/schemas/schema-cloud-config-v1.json"
    if not (found := [folder / name for folder in folders if (folder / name).exists()]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("cloud-init's schema is not here. .ci/run fetches it.")
    schema, config = json.loads(found[0].read_text()), yaml.safe_load(compose(60, 60))
    jsonschema.Draft4Validator(schema).validate(config)
    assert all(f'"{key}"' in json.dumps(schema) for key in config)
    assert not jsonschema.Draft4Validator(schema).is_valid(config | {"write_files": [{"content": ""}]})


def test_on_spot_idle_spares_a_running_job_and_results_until_they_are_fetched(cloud, tmp_path, capsys):
    def work():
        while not (tmp_path / "go").exists():
            time.sleep(0.02)
        return "precious" if os.environ["RANK"] == "0" else None

    cluster = dlnb.workers.ec2("m5.large", 2, spot=True)
    folders, job = [cloud.guard(cluster, n) for n in (0, 1)], cluster.submit(work)
    assert "a worker that holds results is not ended when idle" in capsys.readouterr().err
    until(lambda: all(any(folder.glob("holds/*")) for folder in folders))
    for folder in folders:
        (folder / "idle").write_text("2")
    ticks(folders[0], 2)
    assert not any((folder / "off").exists() for folder in folders)
    (tmp_path / "go").touch()
    until((folders[1] / "off").exists)  # It has nothing to fetch.
    ticks(folders[0], 1)
    assert "degraded" in repr(dlnb.workers.clusters()) and not (folders[0] / "off").exists()
    assert job.wait() == ["precious", None]
    with pytest.raises(ConnectionError, match=r"Worker 1 \(i-\w+\) ended itself, at its idle limit"):
        cluster.run(print)
    until((folders[0] / "off").exists)
    cloud.boots = False
    assert dlnb.workers.clusters() == [] and not cloud.groups() and "ended itself" in capsys.readouterr().err


@pytest.mark.parametrize("cause", ["spot instance back", "max_time"])
def test_a_job_gets_sigterm_in_time_to_save_and_upload(cloud, tmp_path, cause, capsys):
    def work():
        stop = []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        print("training", flush=True)
        while not stop:
            time.sleep(0.02)
        Path("ckpt").mkdir()
        Path("ckpt/state").write_text(Path("data/deep/a b").read_text())
        return "saved"

    s3 = cloud.client("s3")
    s3.create_bucket(Bucket="bucket")
    for key in ("data/deep/a b", "data-not/x"):
        s3.put_object(Bucket="bucket", Key=key, Body=b"rows")
    spot = cause != "max_time"
    with dlnb.workers.ec2("g5.xlarge", spot=spot) as cluster:
        job = cluster.submit(work, inputs="s3://bucket/data/", outputs=f"s3://bucket/{spot}/ckpt", retries=3)
        later = cluster.submit(print, "too late")
        until(lambda: "training" in job.logs())
        cloud.spot_notice = spot
        if not spot:
            (cloud.guard(cluster) / "deadline").write_text(str(round(time.time() + 200)))
        assert job.wait() == ["saved"] and job.status == "stopped" and cause in capsys.readouterr().err
        with pytest.raises(dlnb.Error, match=f"did not finish.*{cause}"):
            later.wait()
        assert s3.get_object(Bucket="bucket", Key=f"{spot}/ckpt/state")["Body"].read() == b"rows"
        assert b"training" in s3.get_object(Bucket="bucket", Key=f"{spot}/ckpt.job-1.log")["Body"].read()
        worker = cluster._record.places[0].folder
        assert subprocess.run(["grep", "-rl", KEY_ID, worker, os.environ["DLNB_HOME"]]).returncode == 1


def test_s3_is_refused_where_it_could_not_last_and_a_failed_upload_is_kept(cloud, monkeypatch, tmp_path):
    def work():
        while not (tmp_path / "go").exists():
            time.sleep(0.02)
        Path("model").write_text("weights")

    cloud.client("s3").create_bucket(Bucket="brief")
    with dlnb.workers.ec2("m5.large") as cluster:
        for options, words in [({"inputs": "s3://brief/x"}, "nothing at"), ({"outputs": "s3://none/x"}, "no bucket")]:
            with pytest.raises(FileNotFoundError, match=words):
                cluster.submit(work, **options)
        with monkeypatch.context() as patch:
            patch.setenv("AWS_SESSION_TOKEN", "temporary")
            with pytest.raises(PermissionError, match="temporary, and ends at a time unknown.*instance_profile"):
                cluster.submit(work, outputs="s3://brief/model")
            patch.setenv("AWS_CREDENTIAL_EXPIRATION", time.strftime("%FT%TZ", time.gmtime(time.time() + 3600)))
            with pytest.raises(PermissionError, match=r"temporary, and ends at \d"):
                cluster.submit(work, outputs="s3://brief/model")
        job = cluster.submit(work, outputs="s3://brief/model")
        cloud.client("s3").delete_bucket(Bucket="brief")
        (tmp_path / "go").touch()
        with pytest.raises(dlnb.Error, match="job-1/model could not be uploaded.*404.*still on the worker"):
            job.wait()
        assert any(cloud.guard(cluster).glob("holds/1")) and cluster.get("job-1/model")[0].read_text() == "weights"
        assert not any(cloud.guard(cluster).glob("holds/1"))


def test_terminate_loses_no_result(cloud, tmp_path):
    def rotate():
        Path("ckpt").mkdir()
        Path("ckpt/best").symlink_to("gone")
        Path("ckpt/last").write_text("kept")
        print("saved", flush=True)
        time.sleep(600)

    s3 = cloud.client("s3")
    s3.create_bucket(Bucket="last")
    (tmp_path / "project").mkdir()
    cluster = dlnb.workers.ec2("m5.large", max_time="1h", env={"COLOUR": "red"})
    deadline = (cloud.guard(cluster) / "deadline").read_text()
    assert dlnb.workers.ec2("m5.large").run(lambda: os.environ["COLOUR"]) == ["red"]
    assert (cloud.guard(cluster) / "deadline").read_text() == deadline
    assert dlnb.workers.ec2("m5.large", env={"COLOUR": "blue"}).run(lambda: os.environ["COLOUR"]) == ["blue"]
    cluster.put("project")
    cluster.submit(lambda: [Path(name).write_text(name) for name in ("model", "project/model")]).wait()
    assert any(cloud.guard(cluster).glob("holds/1"))
    running = cluster.submit(rotate, outputs="s3://last/ckpt")
    until(lambda: "saved" in running.logs())

    key = cluster._record.folder / "key"
    key.rename(tmp_path / "key")
    cluster._workers[0].close_connections()
    with pytest.raises(ConnectionError, match="Nothing is terminated"):
        cluster.terminate()
    (tmp_path / "key").rename(key)
    cluster.terminate()
    assert not cloud.instances() and s3.get_object(Bucket="last", Key="ckpt/last")["Body"].read() == b"kept"
    assert all((tmp_path / "m5-large-job-1" / name).read_text() == name for name in ("model", "project/model"))


def test_addresses_are_signed_for_the_buckets_own_region(monkeypatch):
    from dlnb.workers.aws.account import Account

    monkeypatch.delenv("AWS_ENDPOINT_URL")  # Signing sends nothing.
    signed = Account(None, "eu-west-1").client("s3").generate_presigned_post("bucket", "key")
    assert signed["url"] == "https://bucket.s3.eu-west-1.amazonaws.com/"


def test_with_a_role_and_private_addresses(cloud):
    ec2, s3 = cloud.client("ec2"), cloud.client("s3")
    vpc = ec2.create_vpc(CidrBlock="127.250.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="127.250.1.0/24", AvailabilityZone="us-east-1b")["Subnet"][
        "SubnetId"
    ]
    cloud.client("iam").create_instance_profile(InstanceProfileName="trainer")
    s3.create_bucket(Bucket="role")
    s3.put_object(Bucket="role", Key="in.txt", Body=b"rows")
    # These stand in for what the metadata service would give.
    role = {"AWS_ACCESS_KEY_ID": "role", "AWS_SECRET_ACCESS_KEY": "role"}
    with dlnb.workers.ec2("m5.large", subnet=subnet, private=True, instance_profile="trainer", env=role) as cluster:
        form, _ = cloud.launches[-1]
        assert (
            form["NetworkInterface.1.AssociatePublicIpAddress"] == "false"
            and form["IamInstanceProfile.Name"] == "trainer"
        )
        cluster.submit(
            lambda: Path("in.txt").rename("out.txt"), inputs="s3://role/in.txt", outputs="s3://role/out.txt"
        ).wait()
        assert cluster._record.places[0].host.startswith("127.250.1.")
    assert s3.get_object(Bucket="role", Key="out.txt")["Body"].read() == b"rows"


def test_a_set_up_that_fails_leaves_nothing(cloud):
    with pytest.raises(dlnb.Error, match=r"(?s)No matching distribution.*Nothing is left running"):
        dlnb.workers.ec2("m5.large", requirements=["--no-index", "absent"])
    assert len(cloud.launches) == 1 and not cloud.instances() and not cloud.groups()
