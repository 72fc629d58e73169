"""Gives a job access to S3 without giving it credentials, and reads what a job has uploaded."""

import shutil
import time
from pathlib import Path
from typing import Any

from dlnb.core.errors import Denied, Error, Missing
from dlnb.core.events import Noted
from dlnb.core.units import format_moment
from dlnb.workers.agent.jobs import buckets
from dlnb.workers.aws.account import Account, code_of
from dlnb.workers.protocol import file_stream
from dlnb.workers.protocol.events import Emit
from dlnb.workers.protocol.file_stream import is_s3
from dlnb.workers.state.cluster_record import ClusterRecord

_LONGEST = 7 * 86400  # Seconds that S3 lets a signature last.


def sign(record: ClusterRecord, inputs: dict[str, str], outputs: dict[str, str], emit: Emit) -> list[dict[str, Any]]:
    """For each worker, its inputs and outputs in S3, and when its access `expires`."""
    cloud = record.cloud
    inputs, outputs = ({name: url for name, url in each.items() if is_s3(url)} for each in (inputs, outputs))
    if cloud and cloud.order.instance_profile:  # The user's own login need not reach the bucket.
        signer = None
    else:
        account = _account(record)
        # Local workers use this machine's own login.
        signer = _Signer(account, None if record.provider == "local" else _expiry(account, record, emit))

    def place(url: str, writing: bool) -> dict[str, Any]:
        return signer.place(url, writing) if signer else {"url": url, "region": cloud and cloud.region}

    sources = {name: place(url, False) for name, url in inputs.items()}
    return [
        {
            "inputs": sources,
            "outputs": {name: place(_for_worker(url, index), True) for name, url in outputs.items()},
            "expires": signer and signer.expires,
        }
        for index in range(len(record.places))
    ]


class S3Folder:
    """A folder in S3, read with the AWS login that launched the cluster, or else with the default login."""

    def __init__(self, url: str, record: ClusterRecord | None) -> None:
        self._account = _account(record)
        self._url, (self._bucket, _, self._key) = url, url.removeprefix("s3://").partition("/")
        self._region = _Signer(self._account, None).region(self._bucket)

    def has(self, name: str) -> bool:
        return name in self.names(name)

    def names(self, prefix: str = "") -> list[str]:
        listed = _list(self._account, self._region, self._bucket, f"{self._key}/{prefix}")
        return [each["Key"].removeprefix(f"{self._key}/") for each in listed]

    def fetch(self, name: str, folder: Path) -> Path:
        if not self.has(name):
            raise Missing(f"There is no {name} in {self._url}.")
        reply = self._account.call("s3", "GetObject", self._region, Bucket=self._bucket, Key=f"{self._key}/{name}")
        with reply["Body"] as body, (folder / name).open("wb") as file:
            shutil.copyfileobj(body, file, 1 << 20)
        return folder / name


def _account(record: ClusterRecord | None) -> Account:
    return Account(record.ec2.profile, record.ec2.region) if record and record.cloud else Account(None, None)


def _list(account: Account, region: str, bucket: str, prefix: str) -> list[dict[str, Any]]:
    return account.every("s3", "ListObjectsV2", "Contents", region, Bucket=bucket, Prefix=prefix)


def _for_worker(url: str, index: int) -> str:
    """The URL for one worker's output. A bare s3://bucket means s3://bucket/bucket."""
    return file_stream.for_worker(url if "/" in url[5:] else f"{url}/{url[5:]}", index)


def _expiry(account: Account, record: ClusterRecord, emit: Emit) -> float:
    """When the job's presigned URLs expire. They last no longer than the credentials that signed them."""
    credentials, expires = account.credentials(), time.time() + _LONGEST
    cause = "S3 lets a presigned address last 7 days"
    if credentials.get_frozen_credentials().token:
        known = getattr(credentials, "_expiry_time", None)
        expires = min(expires, known.timestamp()) if known else 0
        when = format_moment(expires) if known else "a time unknown"
        cause = f"Your AWS login is temporary, and ends at {when}"
    if record.cloud and expires < record.cloud.deadline:
        fix = "Launch with an `instance_profile` that may use the bucket, or use local inputs and outputs."
        raise Denied(f"{cause}, but the job may need S3 until {format_moment(record.cloud.deadline)}. {fix}")
    if not record.cloud and expires < time.time() + _LONGEST / 2:
        emit(Noted(f"{cause}. After that the job can't reach S3, and its outputs stay on the worker.", warning=True))
    return expires or time.time() + _LONGEST


class _Signer:
    def __init__(self, account: Account, expires: float | None) -> None:
        """With `expires=None` it signs nothing, and only checks that the buckets and inputs exist."""
        self._account, self.expires = account, expires
        self._regions: dict[str, str] = {}

    def place(self, url: str, writing: bool) -> dict[str, Any]:
        bucket, _, key = url.removeprefix("s3://").partition("/")
        region = self.region(bucket)
        found = {} if writing else buckets.objects(_list(self._account, region, bucket, key), key)
        if not (writing or found):
            raise Missing(f"There is nothing at {url}.")
        if self.expires is None:
            return {"url": url, "region": region}
        client, seconds = self._account.client("s3", region), int(self.expires - time.time())

        def presign(operation: str, **parameters: Any) -> str:
            return str(client.generate_presigned_url(operation, {"Bucket": bucket, **parameters}, seconds))

        if not writing:
            return {"url": url, "signed": {name: presign("get_object", Key=each) for name, each in found.items()}}
        # The upload allows any key with this prefix, since the job's files are not known yet.
        upload = client.generate_presigned_post(bucket, key + "${filename}", ExpiresIn=seconds)
        # With the listings, the worker can see at the job's end whether something else has taken the address.
        listings = [presign("list_objects_v2", Prefix=prefix, MaxKeys=2) for prefix in (key, f"{key}/")]
        return {"url": url, "signed": upload, "listings": listings}

    def region(self, bucket: str) -> str:
        if bucket not in self._regions:
            try:
                headers = self._account.call("s3", "HeadBucket", Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
            except Error as error:
                if code_of(error) in ("404", "NoSuchBucket"):
                    raise Missing(f"There is no bucket {bucket}. `aws s3 mb s3://{bucket}` makes it.") from None
                raise
            self._regions[bucket] = headers.get("x-amz-bucket-region") or self._account.region or "us-east-1"
        return self._regions[bucket]
