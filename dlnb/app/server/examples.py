"""Lists and reads the example notebooks, for JupyterLab's launcher."""

import json
from pathlib import Path
from typing import Any

LABELS = {
    "tour": "Tour",
    "gpipe": "Pipeline",
    "trainer": "Your own trainer",
    "offload": "Larger than memory",
    "finetune": "Fine-tune an LLM",
    "segment": "Segment images",
    "distributed": "Pipeline on workers",
    "dperf": "Profile a loop",
    "bincount": "Count labels",
    "tpu": "Check for a TPU",
    "workers": "Workers",
}


def read(name: str) -> Any:
    """The notebooks are beside this file in a wheel, and at the top of the repository in a checkout."""
    packaged = Path(__file__).with_name("notebooks")
    folder = packaged if packaged.is_dir() else Path(__file__).parents[3] / "notebooks"
    return json.loads((folder / f"{name}.ipynb").read_bytes())
