import pytest

from tests.support import kernel as kernels

LOOP = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in data * 3:
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("cell")) as started:
        assert started.run(kernels.SETUP).status == "ok"
        yield started


def test_the_cell_runs_in_the_notebooks_namespace_and_shows_its_view_and_its_value(kernel):
    cell = kernel.run(f"%%gpipe model --stages 2 --devices cpu --check --out run --name first{LOOP}len(data) + 37")
    view = cell.displays[-2]["text/plain"]
    assert cell.text == "42" and "finished: 2 stages" in view and "Check passed" in view and "step 15" in view
    assert kernel.run("len(run.losses), run.optimizer is optimizer, run.name").text == "(15, True, 'first')"


def test_dperf_works_around_it(kernel):
    assert kernel.run(f"%%dperf --out recording\n%%gpipe model --recompute always --out run{LOOP}").status == "ok"
    phases = "all(recording.phases[name] > 0 for name in ('forward', 'backward', 'optimizer'))"
    assert kernel.run(f"recording.steps, len(run.losses), {phases}").text == "(15, 15, True)"


def test_an_error_shows_the_users_line_and_the_run_is_kept(kernel):
    cell = kernel.run(f"%%gpipe model --out run{LOOP}model(torch.ones(2, 5))")
    assert cell.status == "error" and "-> 7 model(torch.ones(2, 5))" in cell.text and "own_loop" not in cell.text
    assert kernel.run("run.status, len(run.losses)").text == "('failed', 15)"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%gpipe\nran = 1", "MODEL is missing.\nUsage: %%gpipe MODEL [flags]"),
        ("%%gpipe model --epochs 2\nran = 1", "There is no flag --epochs"),
        ("%%gpipe data\nran = 1", "MODEL must be a torch.nn.Module; got a list"),
        ("%%gpipe later\nlater = ran = 1", "later is not defined"),
        ("%%gpipe model --memory 6\nran = 1", "--memory is 6 bytes"),
        ("%gpipe model", "put %%gpipe MODEL above its cell"),
    ],
)
def test_a_wrong_line_runs_nothing(kernel, code, message):
    assert message in kernel.run(code).text and kernel.run("'ran' in dir()").text == "False"


def test_help_and_completion(kernel):
    assert "--out NAME" in (page := kernel.run("%%gpipe?").page) and "--epochs" not in page
    assert kernel.complete("%%gpipe model --o") == ["%%gpipe model --offload", "%%gpipe model --out"]
    assert kernel.complete("%gpipe model data --ep") == ["%gpipe model data --epochs"]
