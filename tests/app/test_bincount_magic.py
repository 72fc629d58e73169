"""`%bincount` in a real kernel."""

import inspect
import re

import pytest

from dlnb.kernels.labels.count_labels import distribution
from dlnb.kernels.magic import BINCOUNT
from tests.support import kernel as kernels

SETUP = """
%load_ext dlnb
import itertools, sys, time
labels, class_names = [0, 2, 2, 255], ["cat", "dog", "eel"]

def endless():
    for number in itertools.count():
        time.sleep(0.01)
        yield {"kind": number % 3}
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("notebook")) as kernel:
        assert kernel.run(SETUP).status == "ok"
        yield kernel


def test_help_and_completion(kernel):
    keywords = list(inspect.signature(distribution).parameters)[1:]
    assert [flag.keyword for flag in BINCOUNT.flags] == keywords
    page = kernel.run("%bincount?").page
    assert all(f"  {flag.name} " in page for flag in BINCOUNT.flags)
    assert kernel.complete("%bincount labels --n") == ["%bincount labels --names"]
    assert kernel.complete("%bincount labels --names class_") == ["%bincount labels --names class_names"]


def test_the_cell_shows_it_once_and_needs_no_torch(kernel):
    *_, final, result = kernel.run("%bincount labels --names class_names --out-of-range drop").displays
    assert set(final) == {"text/html", "text/plain", "image/png"}
    assert "labels 3, classes 3, imbalance 2 to 1, empty 1, left out 1" in final["text/plain"]
    assert result == {"text/plain": "<Distribution of 3 labels in 3 classes: imbalance 2, 1 empty>"}
    assert kernel.run("_").displays[0]["text/html"] == final["text/html"]
    assert kernel.run("'torch' in sys.modules").text == "False"
    assert kernel.run("spread = %bincount labels --progress off").displays == []


def test_a_wrong_label_is_one_line_that_names_the_flag(kernel):
    cell = kernel.run("%bincount labels --names class_names")
    assert cell.status == "error" and cell.displays == []
    assert cell.text.strip() == (
        "UsageError: labels[3] is 255, but --names has 3, for the classes up to 2. "
        "To leave such labels out, pass --out-of-range drop."
    )


def test_the_flag_that_an_error_names_can_be_pasted(kernel):
    kernel.run("import numpy\nbatches = [[numpy.array([0, 1]), numpy.array([1, 1])]]")
    flag = re.search(r"pass (--target .*?)\. ", kernel.run("%bincount batches").text)[1]
    assert kernel.run(f"spread = %bincount batches {flag}\nspread.counts.tolist()").text == "[1, 3]"


def test_progress_shows_and_an_interrupt_leaves_the_counts_so_far(kernel):
    interrupts = []

    def interrupt(cell):
        if not interrupts and any("image/png" in bundle for bundle in cell.displays):
            interrupts.append(kernel.manager.interrupt_kernel())

    cell = kernel.run("%bincount endless() --target kind", interrupt)
    assert cell.text.strip() == "KeyboardInterrupt"
    assert "bincount running: generator" in cell.displays[1]["text/plain"]
    assert "bincount interrupted" in cell.displays[-1]["text/plain"] and "classes 3" in cell.displays[-1]["text/plain"]
