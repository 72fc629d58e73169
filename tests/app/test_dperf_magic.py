import os
import re
import signal
import sys

import pytest

from tests.support import kernel as kernels

TRAIN = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(epochs=1):
    for x, y in data * epochs:
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return "trained"
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("dperf")) as kernel:
        assert kernel.run(kernels.SETUP + TRAIN).status == "ok"
        yield kernel


@pytest.mark.parametrize(
    "cell",
    [
        "a = 2\nprint(a)\n[a * n for n in range(2)]",
        "def f(): return a + 1\na = 4\nf();",
        "a = 5\n'{a} $a'  # a comment",
        "for a in range(3): a",
        "import asyncio\na = 6\nawait asyncio.sleep(0, 'awaited')",
        "%%capture a\nprint('caught')",
        "try:\n    %dperf --progress off dlnb.bincount([-1])\nexcept ValueError:\n    a = 7",
        pytest.param(
            "a = !echo shell\n%pwd",
            marks=pytest.mark.skipif(sys.version_info >= (3, 12) and not kernels.MODERN, reason="IPython 7 fails"),
        ),
    ],
)
def test_a_cell_behaves_as_without_the_magic(kernel, cell):
    def outcome(first):
        kernel.run("a = None")
        done = kernel.run(first + cell)
        return done.status, done.text, kernel.run("getattr(a, 'stdout', a)").text

    assert outcome("%%dperf --progress off\n") == outcome("")


def test_the_view_is_live_and_then_static(kernel):
    cell = kernel.run("%%dperf --out rec --interval 50ms\ntrain(20)")
    assert kernels.WIDGET in cell.displays[0] and any("step time" in str(frame.get("charts")) for frame in cell.frames)
    final = cell.displays[-2]
    assert kernels.WIDGET not in final and "image/png" in final and "steps 100" in final["text/plain"]
    assert cell.text == "'trained'" and kernel.run("rec.steps").text == "100"
    assert "dlnb-shares" in kernel.run("rec").displays[0]["text/html"]


def test_a_statement_in_a_function_and_within_a_profiled_cell(kernel):
    code = "def f(n):\n    x = %dperf --out inner --progress off train(n) + '--ops'\n    return x\nf(2), train()"
    assert kernel.run(f"%%dperf --out outer\n{code}").text == "('trained--ops', 'trained')"
    assert kernel.run("inner.steps, outer.steps").text == "(10, 15)"


def test_an_error_keeps_its_line_and_the_recording(kernel):
    cell = kernel.run("%%dperf --out rec\ntrain()\nmodel(torch.ones(1, 7))")
    assert cell.status == "error" and "shapes cannot be multiplied" in cell.text and "dlnb/" not in cell.text
    assert re.search(r"line 3\n.*-> 3 model" if kernels.MODERN else "-> 3 model", cell.text, re.S)
    assert kernel.run("rec._history.status, rec.steps").text == "('failed', 5)"


def test_an_interrupt_shows_where_and_leaves_no_hook(kernel):
    sent = []

    def interrupt(cell):
        if "began" in cell.text and not sent:
            sent.append(kernel.manager.interrupt_kernel())

    cell = kernel.run("%%dperf --out rec\nprint('began', flush=True)\ntrain(10_000)", interrupt)
    assert "KeyboardInterrupt" in cell.text and "dperf interrupted" in cell.displays[-1]["text/plain"]
    assert (
        re.search(r"-> \d", cell.text) and "unavailable, since for the sampler" not in cell.displays[-1]["text/plain"]
    )
    assert kernel.run("vars(nn.Module)['_compiled_call_impl'], rec._history.status").text == "(None, 'interrupted')"


def test_summaries_and_a_monitor_across_cells(kernel):
    assert kernel.run("%dperf on").displays == []
    assert kernels.WIDGET in kernel.run("%dperf --out watched").displays[0]
    for epochs in (2, 1):
        (line,) = kernel.run(f"train({epochs});").displays
        assert f"steps {5 * epochs} " in line["text/plain"] and "\n" not in line["text/plain"]
    failed = kernel.run("1 / 0")
    assert "dperf: time" in failed.displays[0]["text/plain"] and "steps" not in failed.displays[0]["text/plain"]
    (final,) = kernel.run("%dperf off").displays
    assert "dperf stopped" in final["text/plain"] and "steps 15" in final["text/plain"]
    after = kernel.run("print(*(mark.label for mark in watched._history.marks))")
    number = int(kernel.run("len(In) - 1").text)
    assert after.displays == [] and after.text.split() == [f"[{n}]" for n in range(number - 5, number - 1)]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%%dperf --op\n1", "no flag --op. Did you mean --ops"),
        ("%%dperf --out a.dperf\n1", "--out takes a variable's name"),
        ("%%dperf --interval 0\n1", "--interval must be from 10ms"),
        ("%dperf --progress plane 1", "--progress takes on, plain, off or a variable; got plane. Did you mean plain?"),
        ("%%dperf on\n1", "%dperf on takes one percent sign"),
        ("%dperf of", "Did you mean off"),
        ("%dperf off --ops", "takes no --ops"),
    ],
)
def test_a_mistake_is_one_line(kernel, code, words):
    cell = kernel.run(code)
    assert cell.status == "error" and words in cell.text and not cell.displays
    assert re.fullmatch(r".+(\nUsage: .+)?", cell.text.strip())


def test_help_and_completion(kernel):
    assert "--interval TIME" in kernel.run("%%dperf?").page and "%dperf last" in kernel.run("%dperf?").page
    assert sorted(kernel.complete("%%dperf --o")) == ["%%dperf --ops", "%%dperf --out"]
    assert "%dperf last" in kernel.complete("%dperf la")


@pytest.mark.slow
def test_the_next_kernel_shows_how_one_was_killed(tmp_path):
    with kernels.start(tmp_path) as kernel:
        kernel.run("%load_ext dlnb\n%reload_ext dlnb\n%dperf on")
        assert len(kernel.run("held = b'x' * 300_000_000").displays) == 1
        os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    with kernels.start(tmp_path) as kernel:
        cell = kernel.run("%load_ext dlnb\n%dperf last")
    assert re.search(r"(was killed|breaks off) after .* It held [34]\d\d MB", cell.displays[0]["text/html"])
    assert "name its notebook" in cell.displays[0]["text/html"]


@pytest.mark.slow
def test_last_is_this_notebooks_and_says_whose_and_when(tmp_path):
    def notebook(name):
        env = {"DLNB_HOME": str(tmp_path / "state"), "JPY_SESSION_NAME": str(tmp_path / name)}
        return kernels.start(tmp_path, env=os.environ | env)

    def last(kernel):
        cell = kernel.run("%load_ext dlnb\n%dperf last")
        return cell.text + "".join(each.get("text/html", "") for each in cell.displays)

    with notebook("a.ipynb") as a, notebook("b.ipynb") as b:
        a.run("%load_ext dlnb\n%dperf 'first'")
        refusal = last(b)
        assert re.search(r"This notebook has no recording.* a\.ipynb, \d{4}-\d\d-\d\d \d\d:", refusal)
        assert "by a.ipynb" in b.run(re.search(r"dlnb\.profiler\.load\(.*\)", refusal)[0]).text
        a.run("%dperf on")
        os.kill(a.manager.provisioner.pid, signal.SIGKILL)
        a.manager.restart_kernel(now=True)
        a.client.wait_for_ready(60)
        b.run("%dperf 'second'")
        assert re.search(r"by a\.ipynb, \d{4}-.*a\.ipynb, \d{4}-.*(was killed|breaks off)", last(a), re.S)
        assert "second" in last(b)
    with notebook("a.ipynb") as later:
        assert re.search("was killed|breaks off", last(later))
