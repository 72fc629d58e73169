"""AWS on loopback: moto's server, what moto lacks, and instances that boot from their user data."""

import base64
import contextlib
import getpass
import io
import itertools
import json
import logging
import os
import subprocess
import threading
from unittest import mock
from urllib.parse import parse_qs

import boto3
import yaml
from moto.ec2.models import ec2_backends
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from dlnb.workers.aws import shutdown
from tests.support import sshd
from tests.support.waiting import until

REGION, ACCOUNT, KEY_ID = "us-east-1", "123456789012", "AKIATESTONLYNOTREAL0"
PRICES = {"g5.xlarge": 1.006, "g4dn.xlarge": 0.526, "g6.xlarge": 0.8048, "p4d.24xlarge": 21.9576, "m5.large": 0.096}
_IMAGES = [
    "/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id",
    "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id",
]
# Starts a unit's command, as systemd would.
_SYSTEMCTL = """#!/bin/sh
[ "$1" = enable ] || exit 0
[ -e "$DLNB_GUARD/no-systemd" ] && exit 1
setsid $(sed -n 's/^ExecStart=//p' "$ROOT/etc/systemd/system/$3") >/dev/null 2>&1 &
"""


def boot(machine, user_data):
    """Does what cloud-init would, with every path moved below the machine's root. Returns the keys that may log in."""
    config, root = yaml.safe_load(user_data), machine.root

    def moved(text):
        for folder in ("/var/lib/dlnb", "/usr/local/sbin", "/etc/ssh", "/etc/systemd", "/run/dlnb"):
            text = text.replace(folder, f"{root}{folder}")
        return text

    files = {moved(each["path"]): moved(each["content"]) for each in config["write_files"]}
    files |= {
        f"{root}/bin/systemctl": _SYSTEMCTL,
        moved("/etc/ssh/ssh_host_ed25519_key"): config["ssh_keys"]["ed25519_private"],
    }
    for name, content in files.items():
        path = root / name
        assert path.is_relative_to(root)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        path.chmod(0o700)
    (root / "run").mkdir()
    assert "shutdown -h" not in "".join(files.values())
    for command in config["runcmd"]:
        _run(machine, list(map(moved, command)))
    return "\n".join(config["users"][1]["ssh_authorized_keys"])


def boot_again(machine):
    """The disk is kept and /run is not. cloud-init does nothing, and systemd starts the guard."""
    for path in [*machine.root.glob("run/*"), machine.root / "var/lib/dlnb/off"]:
        path.unlink(missing_ok=True)
    with contextlib.suppress(subprocess.CalledProcessError):  # The machine boots even if a unit fails.
        _run(machine, ["systemctl", "enable", "--now", "dlnb-guard.service"])


def ticks(folder, count):
    """Waits until the guard has looked `count` more times."""
    for _ in range(count + 1):
        before = (folder / "alive").stat().st_mtime_ns
        until(lambda before=before: (folder / "alive").stat().st_mtime_ns > before)


def _run(machine, command):
    env = machine.env | {"PATH": f"{machine.root}/bin:/usr/bin:/bin", "ROOT": str(machine.root)}
    subprocess.run(command, env=env, check=True)


def _refusal(code, status=400):
    body = (
        f"<Response><Errors><Error><Code>{code}</Code><Message>As the test asked.</Message></Error></Errors></Response>"
    )
    return Response(body, status)


class Cloud:
    def __init__(self, folder):
        self._folder, self._moto = folder, DomainDispatcherApplication(create_backend_app)
        self._lock, self._port = threading.RLock(), sshd.free_port()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        self.machines = {}
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_MAX_ATTEMPTS": "1",
            "DLNB_ADDRESS_URL": f"{self.url}/my-address",
            "DLNB_METADATA_URL": self.url,
            "DLNB_SHUTDOWN": 'touch "$DLNB_GUARD/off"',
            "DLNB_LOGIN": getpass.getuser(),
            "DLNB_SSH_CONFIG": sshd.client_config(folder / "ssh_config", f"Port {self._port}"),
        }
        self.reset()

    def reset(self):
        """Ends every instance, and empties the fake account."""
        shutdown.finish_all()  # As at a program's exit, or its threads would outlive the test.
        with self._lock:
            for machine in self.machines.values():
                machine.power_off()
            for backend in ec2_backends[ACCOUNT].values():
                backend.reservations.clear()
                for group in [each for each in backend.describe_security_groups() if each.name != "default"]:
                    backend.delete_security_group(group_id=group.id)
            self.machines, self.calls, self.launches, self._tokens = {}, [], [], {}
            self.boots, self.quota, self.prices, self.address, self.spot_notice = True, 64, PRICES, "203.0.113.7", False
            self.refuse = lambda action, form: None  # May return an error's code.

    def client(self, service, region=REGION):
        keys = {"aws_access_key_id": "observer", "aws_secret_access_key": "observer"}
        return boto3.client(service, region, endpoint_url=self.url, **keys)

    def instances(self, living=True):
        with self._lock:
            found = [each for backend in ec2_backends[ACCOUNT].values() for each in backend.all_instances()]
            return [each for each in found if not living or each.state != "terminated"]

    def groups(self):
        with self._lock:
            found = [each for backend in ec2_backends[ACCOUNT].values() for each in backend.describe_security_groups()]
            return [each for each in found if each.name != "default"]

    def end(self, instance, code):
        with self._lock:
            instance.terminate()
            instance.state_reason.code = code
            if instance.id in self.machines:
                self.machines[instance.id].power_off()

    def stop(self, instance, code="Client.UserInitiatedShutdown", state="stopped"):
        with self._lock:
            instance.stop()
            instance.state_reason.code, instance._state.name = code, state
            if instance.id in self.machines:
                self.machines[instance.id].power_off()

    def states(self):
        """The states of all instances, after switching off those whose guard has shut down."""
        with self._lock:
            self._obey_guards()
            return [each.state for each in self.instances(living=False)]

    def behaviors(self):
        return [each.instance_initiated_shutdown_behavior for each in self.instances()]

    def guard(self, cluster, index=0):
        return self.machines[cluster._record.places[index].instance].root / "var/lib/dlnb"

    def _serve(self, environ, start):
        request = Request(environ, populate_request=False)
        with self._lock:
            self._obey_guards()
            return self._answer(request)(environ, start)

    def _obey_guards(self):
        for instance in self.instances():
            machine = self.machines.get(instance.id)
            if machine and instance.state == "running" and (machine.root / "var/lib/dlnb/off").exists():
                stops = instance.instance_initiated_shutdown_behavior == "stop"
                (self.stop if stops else self.end)(instance, "Client.InstanceInitiatedShutdown")

    def _answer(self, request):
        if request.path == "/my-address":
            return Response(f"{self.address}\n")
        if request.path == "/latest/api/token":
            return Response("token" if request.method == "PUT" else "", 200)
        if request.path.startswith("/latest/"):
            known = request.headers.get("X-aws-ec2-metadata-token") == "token"
            return Response("{}", 401 if not known else 200 if self.spot_notice else 404)
        body = request.get_data()
        is_query = request.mimetype == "application/x-www-form-urlencoded"
        form = {name: values[0] for name, values in parse_qs(body.decode()).items()} if is_query else {}
        action = form.get("Action") or request.headers.get("X-Amz-Target", "").rpartition(".")[2]
        self.calls.append(action)
        if code := self.refuse(action, form):
            return _refusal(code) if is_query else Response(json.dumps({"__type": code}), 400)
        if action in ("GetProducts", "GetServiceQuota", "GetParameter"):
            return self._supplement(action, json.loads(body))
        if action == "SendSSHPublicKey":
            asked = json.loads(body)
            assert asked["InstanceOSUser"] == getpass.getuser()
            (self.machines[asked["InstanceId"]].root / "pushed").write_text(asked["SSHPublicKey"])
            return Response(json.dumps({"Success": True}))
        if action == "DeleteSecurityGroup" and form["GroupId"] in self._groups_in_use():
            return _refusal("DependencyViolation")
        if action == "RunInstances" and form.get("DryRun") != "true":
            return self._launch(request, form)
        named = [each for each in self.instances() if each.id in (form.get("InstanceId"), form.get("InstanceId.1"))]
        if action == "StartInstances" and any(each.state == "stopping" for each in named):
            return _refusal("IncorrectInstanceState")
        if action == "ModifyInstanceAttribute" and not named:
            return _refusal("IncorrectInstanceState")
        if action == "ModifyInstanceAttribute" and any(each.lifecycle == "spot" for each in named):
            return _refusal("UnsupportedOperation")
        stopped = [each for each in named if each.state == "stopped"]
        response = self._pass_on(request)
        for instance in stopped if action == "StartInstances" else ():
            self._start_again(instance)
        for instance in self.instances(living=False) if action in ("TerminateInstances", "StopInstances") else ():
            if instance.state in ("terminated", "stopped") and instance.id in self.machines:
                self.machines[instance.id].power_off()
        for instance in self.instances() if action == "DescribeInstances" else ():  # moto has no passing states.
            instance._state.name = {"pending": "running", "stopping": "stopped"}.get(instance.state, instance.state)
        return response

    def _start_again(self, instance):
        instance._state.name = "pending"
        if machine := self.machines.get(instance.id):
            machine.address = instance.public_ip or instance.private_ip
            assert machine.address.startswith("127.")
            boot_again(machine)
            machine.start((machine.root / "authorized").read_text(), self._worker_env())

    def _worker_env(self):
        return {name: value for name, value in self.env.items() if "ENDPOINT" in name} | _OFFLINE

    def _groups_in_use(self):
        living = {each.id for each in self.instances()}
        return {form.get("NetworkInterface.1.SecurityGroupId.1") for form, made in self.launches if living & set(made)}

    def _pass_on(self, request):
        return Response.from_app(
            self._moto, request.environ | {"wsgi.input": io.BytesIO(request.get_data())}, buffered=True
        )

    def _supplement(self, action, asked):
        if action == "GetServiceQuota":
            return Response(json.dumps({"Quota": {"Value": self.quota}}))
        if action == "GetParameter":
            image = next(each for each in ec2_backends[ACCOUNT][REGION].amis.values() if "ubuntu" in each.name)
            found = asked["Name"] in _IMAGES
            return Response(
                json.dumps({"Parameter": {"Value": image.id}} if found else {"__type": "ParameterNotFound"}),
                200 if found else 400,
            )
        terms = {each["Field"]: each["Value"] for each in asked["Filters"]}
        field, prices = ("volumeApiName", {"gp3": 0.08}) if "volumeApiName" in terms else ("instanceType", self.prices)
        products = [
            {
                "product": {"attributes": {field: name}},
                "terms": {"OnDemand": {"offer": {"priceDimensions": {"rate": {"pricePerUnit": {"USD": str(price)}}}}}},
            }
            for name, price in prices.items()
            if terms.get(field, name) == name
        ]
        return Response(json.dumps({"PriceList": list(map(json.dumps, products))}))

    def _launch(self, request, form):
        """Handles RunInstances with the idempotence and the limits that AWS has and moto lacks."""
        if token := self._tokens.get(form.get("ClientToken")):
            return token[1] if token[0] == form else _refusal("IdempotentParameterMismatch")
        user_data = base64.b64decode(form.get("UserData", ""))
        if len(user_data) > 16_384 or len(form.get("ClientToken", "")) > 64:
            return _refusal("InvalidParameterValue")
        before = {each.id for each in self.instances(living=False)}
        response = self._pass_on(request)
        made = [each for each in self.instances() if each.id not in before]
        self.launches.append((form | {"UserData": user_data.decode()}, [each.id for each in made]))
        self._tokens[form.get("ClientToken")] = form, response
        for instance in made if self.boots and user_data else ():
            address = instance.public_ip or instance.private_ip
            assert address.startswith("127.")
            machine = self.machines[instance.id] = sshd.Machine(self._folder / instance.id, address, self._port)
            machine.start(boot(machine, user_data.decode()), self._worker_env())
        return response


_OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true"}


@contextlib.contextmanager
def serving(folder):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    addresses = (f"127.{1 + os.getpid() % 200}.{n // 250 % 250}.{n % 250 + 1}" for n in itertools.count())
    with mock.patch("moto.ec2.models.elastic_network_interfaces.random_public_ip", lambda: next(addresses)):
        cloud = Cloud(folder)
        thread = threading.Thread(target=cloud._server.serve_forever, args=(0.05,), daemon=True)
        thread.start()
        try:
            yield cloud
        finally:
            cloud.reset()
            cloud._server.shutdown()
            thread.join()
