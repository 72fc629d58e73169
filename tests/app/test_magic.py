"""`%gpipe` in a real kernel."""

import inspect
import subprocess
import sys

import pytest

import dlnb
from dlnb.pipeline.magic import GPIPE
from tests.support import kernel as kernels
from tests.support.kernel import WIDGET

TRAIN = "%gpipe model data --loss cross_entropy --stages 2"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("notebook")) as kernel:
        assert kernel.run(kernels.SETUP).status == "ok"
        yield kernel


def test_loading_imports_nothing_heavy():
    code = """
import sys, IPython
IPython.InteractiveShell.instance().run_line_magic("load_ext", "dlnb")
print(*{"torch", "numpy", "matplotlib", "anywidget", "botocore", "cloudpickle"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


def test_the_flags_are_the_keywords_of_fit_and_all_have_help(kernel):
    keywords = list(inspect.signature(dlnb.fit).parameters)[2:]
    assert sorted(flag.keyword for flag in GPIPE.flags) == sorted([*keywords, "plan"])
    page = kernel.run("%gpipe?").page
    assert all(f"  --{keyword.replace('_', '-')} " in page for keyword in keywords)
    assert all(f"    {keyword}: " in dlnb.fit.__doc__ for keyword in keywords)


@pytest.mark.parametrize(
    ("start", "typed", "matches"),
    [
        ("%gpipe model data ", "--ba", ["--background", "--balance", "--batch-size"]),
        ("run = %gpipe model data ", "--lr-", ["--lr-every", "--lr-scheduler"]),
        ("x = 1\n%gpipe model data --save x ", "--sa", ["--save-every"]),
        ("%gpipe model data --schedule ", "", ["1f1b", "auto", "gpipe", "interleaved", "zero-bubble"]),
        ("%gpipe model data --loss ", "cross", ["cross_entropy"]),
        ("%gpipe ", "mode", ["model"]),
        ("%gpipe model data --val ", "dat", ["data"]),
    ],
)
def test_completion(kernel, start, typed, matches):
    assert sorted(kernel.complete(start + typed)) == [start + match for match in matches]


def test_a_widget_gets_frames_and_is_replaced_by_static_output(kernel):
    cell = kernel.run(f"{TRAIN} --steps 60 --val data")
    live, final, result = cell.displays
    assert WIDGET in live and len(cell.frames) > 1
    assert set(final) == {"text/html", "text/plain", "image/png"}
    assert "gpipe finished" in final["text/plain"] and "step 60 of 60" in final["text/plain"]
    assert list(result) == ["text/plain"]  # The cell shows the run once.
    assert "text/html" in kernel.run("_").displays[0]
    assert kernel.run("len(get_ipython().kernel.comm_manager.comms)").text == "0"


def test_plain_progress_refreshes_without_a_widget(kernel):
    cell = kernel.run(f"run = {TRAIN} --steps 250 --progress plain")
    assert not any(WIDGET in bundle for bundle in cell.displays)
    assert any("running" in bundle["text/plain"] and "image/png" in bundle for bundle in cell.displays)
    assert "finished" in cell.displays[-1]["text/plain"]


def test_an_interrupt_is_one_line_and_leaves_the_run(kernel):
    sent = []

    def watch(cell):
        if cell.frames and cell.frames[-1]["lines"] and not sent:
            sent.append(kernel.manager.interrupt_kernel())

    cell = kernel.run(f"{TRAIN} --steps 100000 --save kept\nprint('went on')", watch)
    assert cell.status == "error" and "gpipe interrupted" in cell.displays[-1]["text/plain"]
    steps = kernel.run("len(dlnb.last_run().losses)").text
    assert cell.text == f"KeyboardInterrupt: The model is as it was after step {steps}. See dlnb.last_run()."
    assert (
        f"Resumed after step {steps}" in kernel.run(f"{TRAIN} --steps 1 --save kept --resume").displays[1]["text/plain"]
    )


def test_a_background_run_draws_while_the_kernel_is_free(kernel):
    assert kernel.run(f"run = {TRAIN} --steps 100000 --background").status == "ok"
    assert kernel.listen(until=lambda cell: len(cell.frames) == 3).frames[-1]["lines"]
    assert kernel.run("run.status").text == "'running'"
    assert kernel.run("run.stop().status").text == "'stopped'"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epoch 2", "There is no flag --epoch. Did you mean --epochs?\nUsage: %gpipe MODEL DATA [flags]."),
        ("--balance 2,3", "--balance adds up to 5, and the model has 4 layers."),
        ("--resume", "--resume needs --save,"),
    ],
)
def test_a_usage_error_is_a_line_or_two_about_flags(kernel, flags, message):
    cell = kernel.run(f"{TRAIN} {flags}")
    assert (cell.status, cell.displays) == ("error", [])
    assert cell.text.startswith(f"UsageError: {message}") and len(cell.text.splitlines()) <= 2


def test_an_error_in_the_users_layer_shows_their_code_and_none_of_ours(kernel):
    cell = kernel.run("""
class Fragile(nn.Module):
    def forward(self, x):
        run = dlnb.last_run()
        if run and run.status == "running" and len(run.losses) == 2:
            return x.no_such_thing
        return x

%gpipe nn.Sequential(*model, Fragile()) data --loss cross_entropy --balance 2,3
""")
    assert "return x.no_such_thing" in cell.text
    assert "stage 2 of 2, in layer 4 (Fragile), at step 3" in (cell.text if kernels.MODERN else str(cell.displays))
    assert "dlnb/" not in cell.text
    assert "gpipe failed" in cell.displays[-1]["text/plain"]


def test_a_plan_is_shown_and_nothing_is_trained(kernel):
    kernel.run("last = dlnb.last_run()")
    (shown,) = kernel.run(f"{TRAIN} --plan --memory 1 GB --check").displays
    assert "gpipe planned: 2 stages" in shown["text/plain"] and "Check passed" in shown["text/html"]
    assert "image/png" in shown and kernel.run("last is dlnb.last_run()").text == "True"


def test_a_long_wait_for_the_plan_is_explained(kernel):
    late = "((time.sleep(3), batch)[1] for batch in data[:1])"
    cell = kernel.run(f"run = %gpipe model {late} --loss cross_entropy")
    assert [bundle["text/plain"][:8] for bundle in cell.waits[:2]] == ["Planning", ""] and WIDGET in cell.displays[0]


def test_the_magic_sees_a_functions_own_variables(kernel):
    cell = kernel.run(
        f"def train(count):\n    run = {TRAIN} --steps count --no-progress\n    return run\ntrain(2).status"
    )
    assert cell.text == "'finished'"
