"""Where `dlnb.last_run()` looks for a detached run. It is kept here, since `attach` must not import torch."""

from typing import Any

# The clusters attached and the s3:// folders loaded since the last run began or was found, oldest first.
places: list[Any] = []


def add(place: Any) -> None:
    places[:] = [*(each for each in places if each != place), place]
