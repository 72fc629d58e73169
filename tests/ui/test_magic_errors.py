"""What a magic shows of an error, and whether the lines that it suggests can be pasted."""

import ast
import re
from functools import reduce
from pathlib import Path

import pytest

import dlnb
from tests.support import kernel as kernels

FAILING = """
from dlnb.core.errors import BadValue, Lost
from dlnb.ui.magics.magic_line import Flag
from dlnb.ui.magics.magic import Magic

def fail(kind):
    error = kind("It went wrong.")
    error.add_note("Two workers may be billing until `max_time`.")
    error.add_note("Try `fetch=False`.")
    raise error

flags = (Flag("max_time", "literal", "", ""), Flag("fetch", "switch", "", ""))
Magic("fail", "", "", ("KIND",), flags).register(get_ipython(), fail)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("notebook")) as kernel:
        yield kernel


@pytest.mark.parametrize("kind", ["BadValue", "Lost", "KeyboardInterrupt", "OSError"])
def test_notes_are_shown_and_name_flags(kernel, kind):
    cell = kernel.run(f"{FAILING}\n%fail {kind}")
    assert cell.status == "error" and "It went wrong." in cell.text
    assert cell.text.count("Two workers may be billing until --max-time.\nTry --fetch False.") == 1


def test_loading_binds_dlnb_but_not_over_a_variable(kernel):
    assert kernel.run("%load_ext dlnb\ndlnb.Error.__name__").text == "'Error'"
    assert "'dlnb'" not in kernel.run("%who_ls").text
    assert kernel.run("dlnb = 'mine'\n%reload_ext dlnb\ndlnb").text == "'mine'"


def test_every_call_that_a_message_suggests_can_be_reached_from_dlnb():
    trees = (ast.parse(path.read_bytes()) for path in Path(dlnb.__file__).parent.rglob("*.py"))
    texts = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    calls = {
        call for text in texts if isinstance(text, str) for call in re.findall(r"(?<![\w.])dlnb\.([\w.]+)\(", text)
    }
    assert "last_run" in calls
    for call in calls:
        assert callable(reduce(getattr, call.split("."), dlnb)), call
