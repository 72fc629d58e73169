import pytest

from dlnb.tpu.report import Report, Reports


def bars(figure):
    (axes,) = figure.axes
    return {each.get_label(): [bar.get_width() for bar in each] for each in axes.containers}


@pytest.mark.parametrize(("compiles", "words"), [(None, "v5e is not checked"), (False, "v5e doesn't compile")])
def test_memory_that_the_compiler_did_not_tell_is_not_plotted_as_free(compiles, words):
    unknown = Report("model", "v5e", 1, 8, 16, compiles)
    assert bars(unknown.plot()) == {"use unknown": [16]}
    known = [Report("model", name, 1, 8, 16, True, size < 16, size) for name, size in [("v4", 6), ("v3", 20)]]
    figure = Reports([unknown, *known]).plot()
    assert bars(figure) == {"used": [0, 6, 16], "free": [0, 10, 0], "missing": [0, 0, 4], "use unknown": [16, 0, 0]}
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [words, "v4", "v3"]
