"""What a variable holds after `run = %gpipe …` is interrupted or fails, and what a copy saved in mid-run suggests."""

import html
import re

import pytest

from tests.support import kernel as kernels

TRAIN = "%gpipe model data --loss cross_entropy --stages 1 --chunks 1"
TOOLS = """
import signal, types
def interrupt(run, logs):
    if len(run.losses) == 3:
        signal.raise_signal(signal.SIGINT)
def fail(run, logs):
    if len(run.losses) == 3:
        1 / 0
def cut_short():
    yield data[0]
    raise KeyboardInterrupt
runs, holder = {}, types.SimpleNamespace()
"""
STOPPED = f"{TRAIN} --steps 9 --progress off --callbacks [interrupt]"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("notebook")) as kernel:
        assert kernel.run(kernels.SETUP + TOOLS).status == "ok"
        yield kernel


@pytest.mark.parametrize(
    ("code", "target", "status"),
    [
        (f"run = {STOPPED}", "run", "interrupted"),
        (f"run = {STOPPED.replace('interrupt', 'fail')}", "run", "failed"),
        pytest.param(
            f"%%time\nrun = {STOPPED}",
            "run",
            "interrupted",
            marks=pytest.mark.skipif(not kernels.MODERN, reason="IPython 7's %%time swallows errors"),
        ),
        (f"%%dperf --progress off\nrun = {STOPPED}", "run", "interrupted"),
        (f"for lr in [1, 2]:\n    runs[f'lr {{lr}}'] = {STOPPED}", "runs['lr 1']", "interrupted"),
        (f"holder.run = {STOPPED}", "holder.run", "interrupted"),
        (f"def f():\n    global run\n    run = {STOPPED}\nf()", "run", "interrupted"),
        (
            f"def f():\n    try:\n        own = {STOPPED}\n    finally:\n        runs['own'] = own\nf()",
            "runs['own']",
            "interrupted",
        ),
    ],
)
def test_the_variable_gets_the_run_and_the_cell_still_fails(kernel, code, target, status):
    kernel.run("run = 'earlier'")
    cell = kernel.run(f"{code}\nprint('went', 'on')")
    assert cell.status == "error" and "went on" not in cell.text and "earlier value" not in cell.text
    found = kernel.run(f"{target} is dlnb.last_run(), {target}.status, len({target}.losses), 'own' in globals()")
    assert found.text == f"(True, '{status}', 3, False)"


@pytest.mark.parametrize(
    ("line", "is_interrupted"),
    [
        (f"{TRAIN} --balance 9", False),
        (f"{TRAIN} --prepare lambda batch: list(cut_short())", True),
        ("%bincount cut_short()", True),
    ],
)
def test_a_call_without_a_result_leaves_the_variable(kernel, line, is_interrupted):
    kernel.run(STOPPED)
    cell = kernel.run(f"kept = 'earlier'\nkept = {line}")
    assert cell.status == "error" and kernel.run("kept").text == "'earlier'"
    assert ("The variable kept still has its earlier value." in cell.text) == is_interrupted


def suggested(cell):
    found = re.findall(r'class="dlnb-copy-code"[^>]*><div[^>]*>([^<]*)', cell.copies[0]["text/html"])
    return list(map(html.unescape, found))


@pytest.mark.parametrize("flag", ["", "--resume", "--no-resume", "--resume off", "--resume=False"])
def test_the_line_of_a_copy_resumes_the_run(kernel, tmp_path, flag):
    first = kernel.run(f"steps = 2\nmine = {TRAIN} {flag} --steps steps --save {tmp_path}/kept  # <b>")
    latest, resume = suggested(first)
    assert kernel.run(f"{latest} is mine").text == "True"
    assert "Resumed after step 2" in kernel.run(f"steps = 4\n{resume}").displays[-1]["text/plain"]
    assert kernel.run("len(mine.losses)").text == "4"


def test_a_run_that_saves_nothing_suggests_no_resume(kernel):
    assert suggested(kernel.run(f"{TRAIN} --steps 1")) == ["dlnb.last_run()"]
