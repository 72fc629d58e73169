"""The folder of dlnb's code, and the folder where it keeps what outlives a kernel."""

import os
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).parents[1]


def state_folder() -> Path:
    chosen = os.environ.get("DLNB_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_state_path("dlnb", appauthor=False)
