"""Keeps a resume from replacing training that exists only in memory.

The check applies only to a model that this process has saved to the folder or loaded from it. Any other model may be
resumed whatever it holds, so Run All works in a new kernel even if an earlier cell trains the model a little.
"""

import os
import weakref
from pathlib import Path

from torch import nn

from dlnb.core.errors import BadValue
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.common.digests import quick_digest

# For each model and each checkpoint's place: the digests of the model's weights whenever it was saved or loaded.
_SAVED_DIGESTS: weakref.WeakKeyDictionary[nn.Module, dict[str, set[str]]] = weakref.WeakKeyDictionary()


def mark_saved(model: nn.Module, place: str | Path) -> None:
    """Records that the checkpoint at `place`, a folder or an S3 address, covers the model's present weights."""
    _SAVED_DIGESTS.setdefault(model, {}).setdefault(_key(place), set()).add(_digest(model))


def check(model: nn.Module, place: str | Path) -> list[str]:
    """Refuses to resume from `place` if that would lose training. Returns a warning if it is saved somewhere else."""
    known = _SAVED_DIGESTS.get(model, {})
    if _key(place) not in known:
        return []
    digest = _digest(model)
    holders = [key for key, digests in known.items() if digest in digests and _exists(key)]
    if _key(place) in holders:
        return []
    if holders:
        return [f"This resume has replaced the model's later training, which is saved in {holders[0]}."]
    raise BadValue(
        f"The model's weights have changed since the checkpoint in {place}, and `resume` would replace them with the "
        "older ones. To train on from the present weights, choose another `save`. To give them up, first call "
        f"dlnb.load({str(place)!r}, model)."
    )


def _key(place: str | Path) -> str:
    return place.rstrip("/") if isinstance(place, str) else os.path.realpath(place)


def _exists(key: str) -> bool:
    return key.startswith("s3://") or CheckpointFolder(Path(key)).has_checkpoint()


def _digest(model: nn.Module) -> str:
    return quick_digest(dict(model.named_parameters()))
