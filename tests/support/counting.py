"""Counts in plain Python and NumPy, and inputs to count."""

import subprocess
import sys
import textwrap

import numpy as np

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
# Counted by NumPy, by a loop on one thread, and by threads.
COUNTS = [37, 70_001, 2_200_003]


def expected(values, weights=None, minlength=0, size=None, dim=None):
    """Drops what is out of range."""
    values = np.asarray(values).astype(np.int64)
    length = max(int(values.max(initial=-1)) + 1, minlength) if size is None else size
    weights = np.ones(values.shape, np.int64) if weights is None else np.asarray(weights)
    weights = weights.astype(np.float64 if weights.dtype.kind == "f" else np.int64)
    kept = (values >= 0) & (values < length)
    if dim is None:
        result = np.zeros(length, weights.dtype)
        np.add.at(result, values[kept], weights[kept])
        return result
    shape, index = list(values.shape), list(np.nonzero(kept))
    shape[dim], index[dim] = length, values[kept]
    result = np.zeros(shape, weights.dtype)
    np.add.at(result, tuple(index), weights[kept])
    return result


def expected_matrix(target, predicted, classes=None):
    target, predicted = np.asarray(target).astype(np.int64), np.asarray(predicted)
    rows, columns = target[target != -100], predicted[target != -100].astype(np.int64)
    classes = max(rows.max(initial=-1), columns.max(initial=-1)) + 1 if classes is None else classes
    result = np.zeros((classes, classes), np.int64)
    np.add.at(result, (rows, columns), 1)
    return result


def same(found, wanted):
    np.testing.assert_array_equal(np.asarray(found.cpu() if hasattr(found, "cpu") else found), wanted, strict=True)


def in_new_python(code, **options):
    """What the code prints. It must end well, and warn of nothing."""
    command = [sys.executable, "-W", "error::UserWarning"]
    for module in ("matplotlib._fontconfig_pattern", "matplotlib._mathtext"):  # Colab's use pyparsing's old names.
        command += ["-W", f"ignore:::{module}"]
    command += ["-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
