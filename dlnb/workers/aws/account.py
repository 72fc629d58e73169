"""Makes every call to AWS, and turns its errors into messages with a cause and a fix."""

import contextlib
import os
import threading
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import botocore.exceptions as aws_errors
import botocore.loaders
import botocore.session
from botocore import xform_name
from botocore.config import Config

from dlnb.core.errors import BadValue, Denied, Error, Lost, Unusable

HOW_TO_LOG_IN = (
    "Run `aws configure` or `aws sso login` in a terminal, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    " To try workers without AWS, use dlnb.workers.local(2)."
)
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "RequestExpired", "UnauthorizedException")
_WRONG = ("AuthFailure", "InvalidClientTokenId", "SignatureDoesNotMatch", "UnrecognizedClientException")
_FORBIDDEN = ("UnauthorizedOperation", "AccessDenied", "AccessDeniedException", "403")
_QUOTA = "Ask for more in the Service Quotas console, under Amazon EC2, or choose a smaller type or another region."
_FIXES = {
    "VcpuLimitExceeded": f"The account's quota of vCPUs for this family is too low. {_QUOTA}",
    "InstanceLimitExceeded": f"The account's quota of instances is too low. {_QUOTA}",
    "MaxSpotInstanceCountExceeded": f"The account's quota of spot vCPUs is too low. {_QUOTA}",
    "PendingVerification": "AWS is still verifying this account for the region. It sends an email when it is done.",
    "OptInRequired": "Enable the region, or accept the image's terms, in the AWS console.",
    "VPCIdNotSpecified": "The region has no default VPC. Run `aws ec2 create-default-vpc`, or give a `subnet`.",
    "AuthFailure.ServiceLinkedRoleCreationNotPermitted": "Spot needs a role that an administrator makes once:"
    " aws iam create-service-linked-role --aws-service-name spot.amazonaws.com",
}
_loading = threading.RLock()  # botocore's sessions and loader are not thread-safe. Its clients are.


@cache
def _loader() -> Any:
    """One loader for all sessions, since reading EC2's service model takes longer than most calls."""
    return botocore.loaders.create_loader(os.environ.get("AWS_DATA_PATH"))


def profiles() -> list[str]:
    try:
        return list(botocore.session.Session().available_profiles)
    except aws_errors.BotoCoreError:
        return []


def code_of(error: BaseException) -> str:
    """AWS's error code behind an error from `Account`, or else the name of botocore's exception class."""
    return str(vars(error).get("code", ""))


@contextlib.contextmanager
def ignoring(code: str) -> Iterator[None]:
    """Suppresses the errors whose AWS code begins with `code`."""
    try:
        yield
    except Error as error:
        if not code_of(error).startswith(code):
            raise


class Account:
    """One AWS session. Don't keep it long: a session goes on using expired credentials after a new login."""

    def __init__(self, profile: str | None, region: str | None) -> None:
        self.profile = profile or os.environ.get("AWS_PROFILE") or None
        if self.profile and self.profile not in profiles():
            known = ", ".join(profiles()) or "none"
            raise BadValue(f"There is no AWS profile {self.profile}. These exist: {known}. `aws configure` makes one.")
        # A profile that only the environment names gives way to keys in the environment, as in AWS's own tools.
        self.profile = profile or (None if os.environ.get("AWS_ACCESS_KEY_ID") else self.profile)
        self._session = botocore.session.Session(profile=self.profile)
        self._session.register_component("data_loader", _loader())
        try:
            region = region or os.environ.get("AWS_REGION") or self._session.get_config_variable("region")
        except aws_errors.BotoCoreError as error:
            raise BadValue(f"AWS's settings can't be read: {error}") from None
        self.region = region or ""
        self._clients: dict[tuple[str, str], Any] = {}

    def own_region(self) -> str:
        """The profile's, even where the environment names another."""
        return str((self.profile and self._session.get_scoped_config().get("region")) or self.region)

    def regions(self) -> list[str]:
        with _loading:
            return list(self._session.get_available_regions("ec2"))

    @cached_property
    def number(self) -> str:
        return str(self.call("sts", "GetCallerIdentity")["Account"])

    def credentials(self) -> Any:
        try:
            with _loading:
                found = self._session.get_credentials()
            if found is None:
                raise aws_errors.NoCredentialsError
            found.get_frozen_credentials()
        except (aws_errors.BotoCoreError, aws_errors.ClientError) as error:
            raise self._explain(error, "sts:GetCallerIdentity") from None
        return found

    def client(self, service: str, region: str | None = None) -> Any:
        key = service, region or self.region or "us-east-1"
        with _loading:
            if key not in self._clients:
                signing: dict[str, Any] = {"signature_version": "s3v4"} if service == "s3" else {}
                if signing and not any(name.startswith("AWS_ENDPOINT_URL") for name in os.environ):
                    # Otherwise URLs are signed for the global host, which redirects for a new bucket.
                    signing["s3"] = {"addressing_style": "virtual"}
                config = Config(connect_timeout=10, read_timeout=60, retries={"mode": "standard"}, **signing)
                self._clients[key] = self._session.create_client(*key, config=config)
            return self._clients[key]

    def call(self, service: str, operation: str, region: str | None = None, **parameters: Any) -> Any:
        try:
            return getattr(self.client(service, region), xform_name(operation))(**parameters)
        except (aws_errors.BotoCoreError, aws_errors.ClientError) as error:
            raise self._explain(error, f"{service}:{operation}") from None

    def every(self, service: str, operation: str, key: str, region: str | None = None, **parameters: Any) -> list[Any]:
        """The items under `key`, from all pages."""
        found = []
        while True:
            page = self.call(service, operation, region, **parameters)
            found += page.get(key, [])
            if not (token := page.get("NextToken") or page.get("NextContinuationToken")):
                return found
            parameters["ContinuationToken" if service == "s3" else "NextToken"] = token

    def _explain(self, cause: Exception, action: str) -> Error:
        about = getattr(cause, "response", None) or {}
        code, said = (about.get("Error", {}).get(part, "") for part in ("Code", "Message"))
        error = self._error(cause, code, said.partition(" Encoded authorization")[0], action)
        vars(error)["code"] = code or type(cause).__name__
        return error

    def _error(self, cause: Exception, code: str, said: str, action: str) -> Error:
        login = "aws sso login" + (f" --profile {self.profile}" if self.profile else "")
        if isinstance(cause, aws_errors.NoCredentialsError | aws_errors.PartialCredentialsError):
            return Denied(f"No AWS credentials were found. {HOW_TO_LOG_IN}")
        if isinstance(cause, aws_errors.MissingDependencyException):
            return Denied("A login from `aws login` needs one more package. Run: pip install 'botocore[crt]'")
        if "Login" in type(cause).__name__:
            return Denied(f"Your AWS login has expired. Run `{login.replace(' sso', '')}`, and try again.")
        if "Free Tier" in said:
            return Denied(
                "An account on AWS's free plan can't launch this type. Upgrade the plan in the billing console."
            )
        if code in _EXPIRED or any(word in type(cause).__name__ for word in ("SSO", "Token")):
            return Denied(f"Your AWS login has expired. Run `{login}`, or renew your keys, and try again.")
        if code in _WRONG:
            causes = f"Check them, this machine's clock, and that {self.region or 'the region'} is enabled"
            return Denied(f"AWS doesn't accept your credentials ({code}). {causes}.")
        if code in _FORBIDDEN:
            return Denied(f"AWS doesn't let you call {action}. dlnb's docs/ec2.md has the policy to ask for. {said}")
        if code in _FIXES:
            return Unusable(f"{_FIXES[code]} AWS says: {said}")
        if isinstance(cause, aws_errors.ConnectionError | aws_errors.HTTPClientError):
            return Lost(f"AWS did not answer {action} in {self.region}. Check the network and the region's name.")
        return Unusable(f"AWS refused {action}: {f'{said} ({code})' if code else cause}")
