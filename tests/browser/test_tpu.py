from playwright.sync_api import expect

from dlnb.tpu.compiler import client

SETUP = "%load_ext dlnb\nimport os\nos.environ['KERAS_BACKEND'] = 'jax'\nimport keras, numpy as np, time"
CELL = """%%tpu --batch-size 250
model = keras.Sequential([keras.Input((48,)), keras.layers.Dense(130, name="odd"), keras.layers.Dense(1)])
model.compile("sgd", "mse")
"""
FIT = """
def wait(epoch, logs):
    while epoch and not os.path.exists("stop"):
        time.sleep(0.05)

tpu_model.fit(np.zeros((99, 48)), np.ones(99), epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=wait)]);
"""


def test_progress_a_report_and_a_live_fit_that_survive_a_reload(open_notebook):
    notebook = open_notebook(SETUP, CELL, FIT)
    notebook.command("notebook:run-all-cells")
    check, fit = notebook.cell(1), notebook.cell(2)
    expect(check).to_contain_text(
        "needs libtpu" if client.why_unavailable() else "Compiling a step of 256 rows for v5e-8"
    )
    expect(fit.locator(".dlnb-chart").first).to_contain_text("loss")
    (notebook.path.parent / "stop").touch()
    expect(fit.locator(".dlnb-result .dlnb-status")).to_have_text(["finished"])
    notebook.wait_until_idle()
    notebook.save_and_reload()
    expect(check.locator(".dlnb-status")).to_have_text(
        ["not checked" if client.why_unavailable() else "compiles and fits"]
    )
    expect(check.locator(".dlnb-finding").last).to_contain_text("odd (Dense) is 130 wide")
    expect(fit).to_contain_text("No TPU is in use")
    assert notebook.errors == []
