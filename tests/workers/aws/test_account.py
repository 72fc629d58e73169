"""What a user is told when AWS or botocore refuses, and what the address lookup trusts."""

import json
import ssl
import urllib.request

import botocore.exceptions as aws_errors
import pytest

import dlnb
from dlnb.workers.aws import network
from dlnb.workers.aws.account import Account

FREE_PLAN = {"Code": "InvalidParameterCombination", "Message": "The instance type is not eligible for Free Tier."}


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        (aws_errors.LoginRefreshRequired(), "Run `aws login`"),
        (aws_errors.UnauthorizedSSOTokenError(), "Run `aws sso login`"),
        (aws_errors.ClientError({"Error": FREE_PLAN}, "RunInstances"), "free plan.*Upgrade the plan"),
    ],
)
def test_a_refusal_names_its_fix(cloud, cause, advice):
    def refuse(**_):
        raise cause

    account = Account(None, "eu-west-1")
    account.client("ec2").meta.events.register("before-call", refuse)
    with pytest.raises(PermissionError, match=advice):
        account.call("ec2", "DescribeInstances")


def test_a_login_that_botocore_cant_read_names_the_package(cloud, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[default]\nlogin_session = arn:aws:iam::123456789012:user/test\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr("botocore.credentials.EC", None)
    with pytest.raises(dlnb.Error, match=r"pip install 'botocore\[crt\]'"):
        Account(None, "eu-west-1").credentials()


def test_the_address_lookup_has_certificates_where_python_has_none(cloud, monkeypatch):
    contexts, handler = [], urllib.request.HTTPSHandler.__init__
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *_: None)
    monkeypatch.setattr(
        urllib.request.HTTPSHandler, "__init__", lambda self, context: handler(self) or contexts.append(context)
    )
    assert network.own_address() == f"{cloud.address}/32"
    assert "Amazon Root CA 1" in json.dumps(contexts[0].get_ca_certs())
