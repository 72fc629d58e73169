import os
import re
from pathlib import Path

import pytest

from dlnb.tpu.compiler import client, local_tpu, targets
from tests.support import kernel as kernels
from tests.support.counting import in_new_python

SETUP = """
%load_ext dlnb
import dlnb, keras, numpy as np
x, y = np.ones((100, 64), "float32"), np.zeros(100, int)
def make(name=None):
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10)], name=name)
    model.compile("sgd", "mse")
    return model
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("tpu"), env=os.environ | {"KERAS_BACKEND": "jax"}) as kernel:
        assert kernel.run(SETUP).status == "ok"
        yield kernel


def test_the_manuals_examples_run(kernel):
    examples = re.findall(r"```ipython\n(.*?)```", (Path(__file__).parents[2] / "docs/tpu.md").read_text("utf-8"), re.S)
    cells = list(map(kernel.run, examples))
    kernel.run(SETUP)  # The examples have their own `x` and `y`.
    assert [cell.status for cell in cells] == ["ok"] * 4, [cell.text for cell in cells]
    verdict, flags = (
        ("not checked", "(None, None, ") if client.why_unavailable() else ("compiles and fits", "(True, True, ")
    )
    assert verdict in cells[0].displays[-2]["text/html"] and flags in cells[2].text
    assert "No TPU is in use" in cells[0].displays[-1]["text/plain"]


def test_the_outermost_model_is_found_and_flags_may_name_what_the_cell_defines(kernel):
    cell = kernel.run(
        "%%tpu --batch-size rows --out mine --target v5e-1,v6e-1\nrows, inner = 32, make()\n"
        "outer = keras.Sequential([keras.Input((64,)), inner], name='<outer>')\nouter.compile('sgd', 'mse')\n'last'"
    )
    assert cell.text == "'last'" and "&lt;outer&gt;" in cell.displays[-3]["text/html"]
    assert (
        kernel.run("mine.sync_to_cpu() is outer, [each.batch_size for each in tpu_report]").text == "(True, [32, 32])"
    )


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%%tpu --target v9\nran = True", "Known: v2-8"),
        ("%%tpu --batchsize 8\nran = True", "Did you mean --batch-size"),
        ("%%tpu --progress plian\nran = True", "Did you mean plain"),
        ("%%tpu --out tpu_report\nran = True", "tpu_report gets the report. Choose another --out"),
        ("%%tpu\na, b = make(), make()", "several models: a, b. End it with the name of one"),
        ("%%tpu\n1", "made no model"),
        ("%tpu saved/model.keras", "needs quotes: %tpu 'saved/model.keras'"),
        ("%tpu", "MODEL is missing"),
        ("%tpu keras.Sequential()", "not built"),
    ],
)
def test_mistakes(kernel, code, words):
    cell = kernel.run(code)
    assert cell.status == "error" and words in cell.text and "Traceback" not in cell.text
    assert kernel.run("'ran' in globals()").text == "False"


def test_help_and_completion(kernel):
    assert "--largest-batch" in kernel.run("%tpu?").page
    assert kernel.complete("%%tpu --ta") == ["%%tpu --target"] and "%tpu m --target v6e-8" in kernel.complete(
        "%tpu m --target v6"
    )


def test_without_keras_the_cell_says_how_to_get_it(tmp_path):
    with kernels.start(tmp_path) as kernel:
        kernel.run("%load_ext dlnb\nimport sys\nsys.modules['keras'] = None")
        assert "This needs Keras. Run: pip install" in kernel.run("%%tpu\nimport keras").text


def test_a_missing_extra():
    code = """
    import sys, dlnb
    sys.modules["keras"] = None
    try:
        dlnb.tpu.convert("model.keras")
    except ImportError as error:
        print(error)
    """
    assert "pip install 'keras>=3.16'" in in_new_python(code)


def test_a_tpu_is_found_by_its_device_files_and_not_by_a_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(local_tpu, "ROOT", tmp_path)
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-16")
    assert local_tpu.find() is None
    for number, kind in enumerate(["0x0042", *["0x005e"] * 4]):  # The first is Google's network card.
        (device := tmp_path / f"sys/bus/pci/devices/{number}").mkdir(parents=True)
        (device / "vendor").write_text("0x1ae0\n")
        (device / "device").write_text(f"{kind}\n")
    assert local_tpu.find().name == "v5e-16"
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE")
    assert targets.find(local_tpu.find().name).devices == 4


def test_dperf_around_a_converted_fit_counts_its_steps(kernel):
    assert kernel.run("converted = %tpu make() --batch-size 16 --progress off").status == "ok"
    cell = kernel.run("%%dperf --out rec\nconverted.fit(x, np.zeros((100, 10)), batch_size=20, epochs=2);")
    assert cell.displays[-1]["text/plain"].startswith("dperf finished") and kernel.run("rec.steps").text == "10"
