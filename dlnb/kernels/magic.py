"""The `%bincount` magic: its help and its flags."""

from typing import Any

from dlnb.ui.magics.magic import PROGRESS, Magic
from dlnb.ui.magics.magic_line import Flag

_ABOUT = """
Count labels, and show their distribution, imbalance, empty classes and balancing weights.

    %bincount LABELS [flags]
    spread = %bincount train_loader --names class_names
    loss = nn.CrossEntropyLoss(weight=spread.weights)
    %bincount loader --target mask --size 21 --out-of-range drop

LABELS is a tensor, an array, a list or a column, of any shape; or a Dataset or DataLoader,
whose targets are counted. Labels may be strings. Labels of -100 are left out.
Values are Python expressions.

The result has counts, names, weights, imbalance, empty and plot(). From plain Python, call
dlnb.bincount for the counts.
"""
_FLAGS = (
    Flag("names", "value", "NAMES", "The class names: a list, {number: name} or {name: number}."),
    Flag("size", "value", "N", "How many classes there are. Default: the names, or the largest label plus one."),
    Flag(
        "target",
        "named",
        "PART",
        "Where an item has its labels: a key, an index or a function(item). "
        "Default: its last part, or the key labels, label, targets, target or y.",
    ),
    Flag(
        "out_of_range",
        "literal",
        "WHAT",
        "raise, or drop labels that are not a class, such as 255 in a mask.",
        ("raise", "drop"),
    ),
    PROGRESS,
)


def _count(*args: Any, **keywords: Any) -> Any:
    from dlnb.kernels.labels.count_labels import distribution  # Imports NumPy, which loading the extension must not.

    return distribution(*args, **keywords)


BINCOUNT = Magic("bincount", _ABOUT, "%bincount labels", ("LABELS",), _FLAGS)


def register(shell: Any) -> None:
    BINCOUNT.register(shell, _count)
