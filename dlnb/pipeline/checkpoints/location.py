"""Checks the `save` argument, which is a folder on this machine or an s3:// address."""

import os
from pathlib import Path
from typing import Any

from dlnb.core.errors import BadType, BadValue


def bucket(value: Any) -> str | None:
    if not (isinstance(value, str) and value.startswith("s3://")):
        return None
    if "/" not in value[5:].strip("/"):
        raise BadValue(f"A checkpoint in S3 needs a folder in the bucket, as in s3://bucket/run-1; got {value}.")
    return value.rstrip("/").removesuffix("/checkpoint.json")


def folder(value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise BadType(f"`save` must be the path of a folder; got {value!r:.60}.")
    if "://" in os.fspath(value):
        detached = "Only a detached job, with `on` and `background`, saves to s3://."
        raise BadValue(f"`save` must be a folder on this machine; got {value}. {detached}")
    return Path(value).expanduser().absolute()  # So that a later os.chdir doesn't move the checkpoint.
