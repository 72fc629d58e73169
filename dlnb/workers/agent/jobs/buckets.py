"""Transfers a job's inputs and outputs to and from S3, with presigned URLs or the machine's own role."""

import re
import secrets
import shutil
import time
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from dlnb.workers.protocol import file_stream

LARGEST_POST = 5 * 1024**3


def objects(listed: Iterable[dict[str, Any]], key: str) -> dict[str, str]:
    """Maps each file's path within the input `key` to its S3 key. `listed` is S3's listing for that prefix."""
    folder = key.rstrip("/") + "/" if key else ""
    keys = [each["Key"] for each in listed if not each["Key"].endswith("/")]
    return {".": key} if key in keys else {each[len(folder) :]: each for each in keys if each.startswith(folder)}


class S3Location(ABC):
    def __init__(self, about: dict[str, Any]) -> None:
        self._about, self.url = about, about["url"]
        self._bucket, _, self._key = about["url"].removeprefix("s3://").partition("/")

    def download(self, target: Path) -> None:
        found = self._sources()
        if not found:
            raise OSError(f"There is nothing at {self.url}.")
        for name, source in found.items():
            if name.startswith("/") or ".." in Path(name).parts:
                raise OSError(f"The key {name} in {self.url} would land outside the input's folder.")
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            self._get(source, target / name)

    def upload(self, path: Path) -> None:
        """Uploads every file that it can, giving up after three errors, and then raises the first error."""
        errors = []
        for entry in file_stream.list_entries(path, skip=file_stream.is_broken):
            try:
                if entry.size is not None:
                    self._put(entry.path, self._key if entry.name == "." else f"{self._key}/{entry.name}")
            except OSError as error:
                errors.append(error)
                if len(errors) == 3:
                    break
        if errors:
            raise errors[0]

    def upload_beside(self, path: Path, suffix: str) -> None:
        self._put(path, self._key + suffix)

    def beside(self, suffix: str) -> "S3Location":
        """The location whose key is this key plus `suffix`. A presigned upload allows any such key."""
        return type(self)(self._about | {"url": self.url + suffix})

    def is_taken(self) -> bool:
        """Whether there is a file at this address, or below it."""
        keys = self._first_keys()
        return any(key == self._key or (key.startswith(f"{self._key}/") and not key.endswith("/")) for key in keys)

    @abstractmethod
    def _first_keys(self) -> list[str]:
        """Up to two keys that begin with this key, and up to two that begin with this key and a slash."""

    @abstractmethod
    def _sources(self) -> dict[str, str]: ...

    @abstractmethod
    def _get(self, source: str, path: Path) -> None: ...

    @abstractmethod
    def _put(self, path: Path, key: str) -> None: ...


class _Presigned(S3Location):
    def _first_keys(self) -> list[str]:
        keys: list[str] = []

        def once(address: str) -> None:
            with urllib.request.urlopen(address, timeout=60) as reply:
                listing = ElementTree.parse(reply)
            # boto3 signs a request for URL-encoded keys, and normally decodes them itself.
            decode = unquote_plus if listing.findtext("{*}EncodingType") == "url" else str
            keys.extend(decode(key.text or "") for key in listing.findall("{*}Contents/{*}Key"))

        for address in self._about.get("listings", ()):
            _retry(partial(once, address))
        return keys

    def _sources(self) -> dict[str, str]:
        return dict(self._about["signed"])

    def _get(self, source: str, path: Path) -> None:
        def once() -> None:
            with urllib.request.urlopen(source, timeout=60) as reply, path.open("wb") as file:
                shutil.copyfileobj(reply, file, 1 << 20)
                if file.tell() != int(reply.headers.get("Content-Length", file.tell())):
                    raise OSError("the download was cut short")

        _retry(once)

    def _put(self, path: Path, key: str) -> None:
        size, signed, boundary = path.stat().st_size, self._about["signed"], secrets.token_hex(16)
        if size > LARGEST_POST:
            raise OSError(f"{path.name} is over the 5 GB that a presigned upload takes. Use an instance_profile.")
        part = f"--{boundary}\r\nContent-Disposition: form-data; name="
        fields = signed["fields"] | {"key": key}
        head = "".join(f'{part}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
        start, end = f'{head}{part}"file"; filename="file"\r\n\r\n'.encode(), f"\r\n--{boundary}--\r\n".encode()
        kind, length = f"multipart/form-data; boundary={boundary}", str(len(start) + size + len(end))

        def body() -> Iterator[bytes]:
            yield start
            with path.open("rb") as file:
                # Send no more than Content-Length, since a log may grow meanwhile.
                yield from iter(lambda: file.read(min(1 << 20, size - file.tell())), b"")
            yield end

        def once() -> None:
            request = urllib.request.Request(signed["url"], body(), {"Content-Type": kind, "Content-Length": length})
            urllib.request.urlopen(request, timeout=120).close()

        _retry(once)


def _retry(action: Callable[[], None]) -> None:
    """Tries up to four times. The error quotes neither the URL nor S3's reply, since both hold the signature."""
    for pause in (1, 2, 4, 0):
        try:
            return action()
        except urllib.error.HTTPError as error:
            code = re.search(rb"<Code>(\w+)", error.read())
            problem = f"S3 answered {error.code} {code[1].decode() if code else error.reason}"
            if error.code < 500:
                break
        except (OSError, HTTPException) as error:
            problem = str(getattr(error, "reason", error))
        time.sleep(pause)
    raise OSError(problem)


class _WithRole(S3Location):
    @cached_property
    def _client(self) -> Any:
        import boto3

        return boto3.client("s3", region_name=self._about["region"])

    def _first_keys(self) -> list[str]:
        listed = partial(self._client.list_objects_v2, Bucket=self._bucket, MaxKeys=2)
        pages = [listed(Prefix=prefix) for prefix in (self._key, f"{self._key}/")]
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def _sources(self) -> dict[str, str]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._key)
        return objects((each for page in pages for each in page.get("Contents", ())), self._key)

    def _get(self, source: str, path: Path) -> None:
        self._client.download_file(self._bucket, source, str(path))

    def _put(self, path: Path, key: str) -> None:
        self._client.upload_file(str(path), self._bucket, key)


def location_of(about: dict[str, Any]) -> S3Location:
    return (_Presigned if "signed" in about else _WithRole)(about)
