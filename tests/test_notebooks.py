import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from dlnb.tpu.compiler import client
from tests.support import kernel as kernels

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
FITS = "is not checked" if client.why_unavailable() else "compiles and fits"


def run(name, folder, edit=lambda source: source):
    """All that the notebook prints and shows, as text."""
    text = ""
    with kernels.start(folder) as kernel:
        for cell in nbformat.read(ROOT / "notebooks" / name, as_version=4).cells:
            if cell.cell_type == "code":
                result = kernel.run(edit(cell.source), timeout=900)
                assert result.status == "ok", result.text
                text += result.text + "".join(bundle["text/plain"] for bundle in result.displays)
    return text


def test_the_demo_reaches_97_percent_and_its_html_holds_the_view(tmp_path):
    page = tmp_path / "gpipe.html"
    printed = subprocess.check_output([sys.executable, ROOT / "scripts" / "demo.py", page], text=True)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) >= 97
    assert float(re.search(r"Largest difference in any weight: (\S+)", printed)[1]) < 1e-9
    assert str(page) in printed
    html = page.read_text("utf-8")
    assert html.count('class="dlnb-result ') == 2 and "2 stages" in html and "Resumed after step 30" in html


def test_qlora_passes_its_check_resumes_and_lowers_the_held_out_loss(tmp_path):
    """With two of the model's thirty blocks, shorter texts and fewer steps, which spares CI minutes."""

    def shrink(source):
        source = source.replace("quantization_config=", "num_hidden_layers=2, quantization_config=")
        source = source.replace("max_length=48", "max_length=12").replace("tempfile.mkdtemp()", "'run'")
        return source.replace("--steps 8", "--steps 4").replace("--steps 16", "--steps 8")

    text = run("finetune.ipynb", tmp_path, shrink)
    first, last = map(float, re.search(r"Held-out loss: ([\d.]+) at first, ([\d.]+) at the end", text).groups())
    assert text.count("gpipe finished: 2 stages") == 2 and "Check passed" in text and "Resumed after step 4" in text
    assert last < first - 0.3 and re.search("When a function is called, the.+", text)


def test_full_fine_tuning_in_less_than_the_weights_is_interrupted_resumes_and_generates(tmp_path):
    """With shorter texts and fewer steps."""
    text = run(
        "offload.ipynb",
        tmp_path,
        lambda source: source.replace("max_length=64", "max_length=12").replace("--steps 8", "--steps 4"),
    )
    first, last = map(float, re.search(r"Held-out loss: ([\d.]+) at first, ([\d.]+) at the end", text).groups())
    assert "gpipe interrupted" in text and "Check passed" in text and "Resumed after step 3" in text
    assert "The plan offloads" in text and last < first and re.search("When a function is called, the.+", text)


def test_one_line_lets_an_sft_trainer_train_in_less_memory_with_the_same_losses(tmp_path):
    """With a third of the model's blocks, shorter texts and fewer steps."""

    def shrink(source):
        source = source.replace("dtype=torch.float32", "dtype=torch.float32, num_hidden_layers=10")
        return (
            source.replace("max_length=64", "max_length=16")
            .replace("max_steps=4", "max_steps=2")
            .replace("1GB", "700MB")
        )

    text = run("trainer.ipynb", tmp_path, shrink)
    assert "gpipe finished" in text and "offload" in text and "Peak with dlnb" in text
    assert float(re.search(r"Largest difference in a step's loss: (\S+)", text)[1]) < 1e-3


def test_segmenting_stops_early_with_its_best_weights(tmp_path):
    text = run("segment.ipynb", tmp_path)
    overlap = float(re.search(r"Stopped after \d+ epochs. Overlap: ([\d.]+)", text)[1])
    assert "gpipe stopped: 2 stages" in text and overlap > 0.7
    assert abs(float(re.search(r"where iou was ([\d.]+\d)", text)[1]) - overlap) < 0.002


def test_counting_finds_the_missing_class_and_the_matrix_shows_its_cost(tmp_path):
    text = run("bincount.ipynb", tmp_path)
    assert "Empty classes: 9 (nine)." in text and "nine 0%" in text
    assert "labels 10,000,000, classes 50,257" in text


@pytest.mark.alone
def test_profiling_finds_the_slow_loading_and_the_leak(tmp_path):
    text = run("dperf.ipynb", tmp_path)
    slow, mended, tuned, leaking = text.split("dperf finished")[1:]
    assert "data-bound" in slow and "data-bound" not in mended and "memory-growth" in leaking
    assert "convolution" in mended and "dperf: time" in leaking
    assert "fused optimizer" in tuned and "`kept`, " in leaking and "Held by: `forgotten` 200 MB" in leaking


def test_the_tpu_notebook_trains_both_models_and_mends_the_third(tmp_path):
    text = run("tpu.ipynb", tmp_path)
    assert [float(each) > 90 for each in re.findall(r"Held-out accuracy: ([\d.]+)%", text)] == [True, True]
    assert re.findall(r"tpu: (\w+) (.+?) on v5e-8", text)[-2:] == [("gated", "doesn't compile"), ("gated", FITS)]
    assert "dynamic-shape: gate (Gate)" in text and "No TPU is in use" in text


def test_two_local_workers_train_one_model(tmp_path):
    text = run("workers.ipynb", tmp_path)
    assert "[1] lr 0.3" in text and float(re.search(r"Held-out accuracy: ([\d.]+)%", text)[1]) > 88
    assert "This machine knows of no cluster" in text


def test_the_tour_takes_down_five_walls(tmp_path):
    text = run("tour.ipynb", tmp_path)
    slow, mended = re.findall(r"dperf finished.*\n(?:.*\n)*?data (\d+)%", text)
    assert "imbalance 33.6 to 1" in text and int(slow) > 2 * int(mended)
    assert "num_workers=2" in text and text.count("gpipe finished") == 2
    assert "gpipe finished: 2 stages" in text and "distributed" in text and f"pumps {FITS}" in text
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", text)[1]) > 97
