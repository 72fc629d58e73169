"""Remembers each profile and region in which this machine has seen a cluster, so that a listing checks them all."""

import filelock

from dlnb.core import files
from dlnb.workers.aws.account import Account
from dlnb.workers.state import cluster_record

_KIND, _VERSION = "dlnb region list", 1


def used() -> list[tuple[str | None, str]]:
    path = cluster_record.root() / "regions.json"
    return [tuple(each) for each in files.read_document(path, _KIND, _VERSION)["used"]] if path.exists() else []


def remember(account: Account) -> None:
    cluster_record.root().mkdir(mode=0o700, parents=True, exist_ok=True)
    with filelock.FileLock(cluster_record.root() / ".regions.lock"):
        if (account.profile, account.region) not in (before := used()):
            content = files.document(_KIND, _VERSION, {"used": [*before, (account.profile, account.region)]})
            files.write_private(cluster_record.root() / "regions.json", content)
