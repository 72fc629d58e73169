import base64
import json
import math
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlnb.core import events
from dlnb.core.errors import Notice
from dlnb.core.events import Span
from dlnb.ui.content.training import TrainingBoard
from dlnb.ui.drawing import static_output, svg_charts
from dlnb.ui.drawing.series import Series
from dlnb.ui.live import surfaces
from dlnb.ui.live.frames import Frames
from tests.support.plain import batches, fit, mlp


def board_after(steps, name="Linear", total=None):
    board = TrainingBoard()
    stages = tuple(events.StageSummary((name,), "cpu", 10, lane) for lane in (0, 1))
    board.apply(events.Started("gpipe", "2 stages", stages, total, None))
    for step in range(1, steps + 1):
        board.apply(events.Stepped(step, 1, 2 + math.sin(step), 0.1, 32, step / 4))
    return board


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=200))
def test_a_series_keeps_the_mean_and_extremes_of_each_bucket(values):
    series = Series(capacity=8)
    for x, y in enumerate(values):
        series.add(x, y)
    starts = range(0, len(values), series.stride)
    buckets = [np.array(values[start : start + series.stride]) for start in starts]
    expected = [(x + (len(b) - 1) / 2, b.mean(), b.min(), b.max()) for x, b in zip(starts, buckets, strict=True)]
    assert len(series) <= 8
    np.testing.assert_allclose(series.points(), expected, atol=1e-6)


@pytest.mark.slow
def test_a_million_steps_give_no_more_to_draw_than_a_thousand():
    short, long = (Frames().next(board_after(steps))["lines"] for steps in (1024, 1_000_000))
    assert all(len(long[key]["points"]) <= len(short[key]["points"]) for key in short)
    assert long["loss/training"]["points"][-1][0] > 998_000


@given(st.lists(st.integers(0, 400), min_size=1, max_size=14))
def test_deltas_add_up_to_the_snapshot(bursts):
    board, frames, lines, step = board_after(0), Frames(), {}, 0
    for burst in bursts:
        for step in range(step + 1, step + burst + 1):  # noqa: B020
            board.apply(events.Stepped(step, 1, math.exp(-step / 200), 0.1, 1, step))
        for key, delta in json.loads(json.dumps(frames.next(board)))["lines"].items():
            lines[key] = lines.get(key, [])[: delta["start"]] + delta["points"]
    for key, whole in Frames().next(board)["lines"].items():
        assert list(map(tuple, lines[key])) == whole["points"]


def test_speed_time_left_and_idle_share():
    board = board_after(100, total=400)
    board.apply(events.Timed(100, (Span(0, "forward", 0, 0, 0.006), Span(1, "backward", 0, 0.002, 0.01)), 0.012))
    assert "samples/s 128, time left 1 min 15 s" in board.text()
    assert board.gantt().title == "timeline of step 100: 10 ms, 30% idle"


def test_numbers_that_are_not_finite_are_shown_but_not_drawn():
    board = board_after(3)
    board.apply(events.Validated(3, {"val_loss": math.nan}))
    assert "val loss nan" in board.text()
    assert json.dumps(Frames().next(board), allow_nan=False) and static_output.picture(board)


def test_the_users_text_stays_text():
    text = '</td><script>alert("&")</script> $\\oops{$'
    board = board_after(3, name=text)
    for event in (
        events.Noted(text),
        events.Saved(3, text),
        events.Validated(3, {text: 1}),
        events.Ended("failed", 1, text),
    ):
        board.apply(event)
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(static_output.bundle(board, static_output.picture(board))["text/html"])
    assert "script" not in tags
    assert sum(text in each for each in texts) == 6


def test_a_terminal_gets_a_summary(capsys):
    run = fit(mlp(), batches(), balance=[2, 3], chunks=2, progress=True)
    printed = capsys.readouterr().out
    assert printed.startswith("gpipe finished: 2 stages")
    assert f"loss {run.losses[-1]:.4g}" in printed and "stage 2 on cpu: Linear, Tanh, Linear" in printed


def test_a_fault_in_drawing_does_not_cost_the_run(monkeypatch):
    monkeypatch.setattr(surfaces.Terminal, "finish", lambda *_: 1 / 0)
    with pytest.warns(Notice, match="could not draw"):
        assert fit(mlp(), batches(), progress=True).status == "finished"


def test_the_sketch_is_an_svg_with_each_point_in_its_place_and_names_as_text():
    board = board_after(40)
    board.apply(events.Validated(40, {"<b>&": 0.5}))
    svg = ElementTree.fromstring(base64.b64decode(svg_charts.source(board.charts()).partition(",")[2]))
    assert "<b>&" in svg.itertext() and svg_charts.source(board_after(0).charts()) == ""
    x, y = np.array([pair.split(",") for pair in svg.find(".//{*}polyline").get("points").split()], float).T
    steps = np.arange(1, 41)
    assert np.corrcoef(x, steps)[0, 1] > 0.9999 and np.corrcoef(y, np.sin(steps))[0, 1] < -0.9999


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=5))
def test_any_losses_can_be_sketched(losses):
    board = board_after(0)
    for step, loss in enumerate(losses, 1):
        board.apply(events.Stepped(step, 1, loss, 0.0, 1, step))
    assert not re.search(rb"nan|inf", base64.b64decode(svg_charts.source(board.charts()).partition(",")[2]))
