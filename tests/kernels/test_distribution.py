import io
import re
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import dlnb
from dlnb.kernels.census import distribution
from dlnb.kernels.summary import Counted, Summary
from dlnb.kernels.view import CountBoard
from dlnb.ui import static_output
from tests.support.counting import same

LABELS = [0, 3, 3, 1, 3, 0, 3]
X, Y = torch.zeros(7, 2), torch.tensor(LABELS)
Item = namedtuple("Item", "x label weight")


def count(labels, **options):
    return distribution(labels, progress=False, **options)


class Pictures(Dataset):
    classes = ("ant", "bee", "cat", "dog", "eel")
    targets = (1,) * 7  # Stale, as when __getitem__ renumbers.

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return "picture", LABELS[index]


class Stream(IterableDataset):
    def __iter__(self):
        return ({"input_ids": 9, "labels": torch.tensor([label, -100])} for label in LABELS)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LABELS, {}),
        (tuple(LABELS), {}),
        (Y.float()[:, None], {}),
        ((X, Y), {}),
        (pd.Series(LABELS), {}),
        (pd.DataFrame({"kind": LABELS, "label": 1}), {"target": "kind"}),
        ({"x": X, "y": Y}, {}),
        (TensorDataset(X, Y), {}),
        (TensorDataset(X, Y, Y + 1), {"target": 1}),
        (Subset(TensorDataset(X, Y), range(7)), {}),
        (DataLoader(TensorDataset(X, Y), batch_size=3, shuffle=True), {}),
        (DataLoader(Stream(), batch_size=2), {}),
        (Stream(), {}),
        ([(X[:4], Y[:4]), (X[4:], Y[4:])], {}),
        ([LABELS[:2], [], LABELS[2:]], {}),
        ([(0, {"labels": Y})], {}),
        (iter(LABELS), {}),
        ([[[0, 3], [3, 1]], [[3, 0], [3, -100]]], {}),
        (DataLoader([{"label": label} for label in LABELS], 2, collate_fn=list), {}),
        (DataLoader([(0.0, label) for label in LABELS], 2, collate_fn=list), {}),
        ([Item(0, label, 5) for label in LABELS], {}),
        ([Item(label, 5, 5) for label in LABELS], {"target": "x"}),
        ([{"kinds": [Y[:5], Y[5:]]}], {"target": "kinds"}),
        ({"labels": [LABELS[:2], LABELS[2:]]}, {}),
        (pd.Series([LABELS[:2], LABELS[2:]]), {}),
        (pd.Series(LABELS, dtype=object), {}),
        (pd.Series(LABELS, dtype="category"), {}),
        (pd.Series(pd.Categorical.from_codes([*LABELS, -1], ["z", "y", "x", "w"])), {}),
        (TensorDataset(torch.eye(4)[Y]), {"target": lambda item: item[0].argmax()}),
        (np.array([*LABELS, 255, 254], np.uint8), {"size": 4, "out_of_range": "drop"}),
        ([*LABELS, -1], {"size": 4, "out_of_range": "drop"}),
    ],
)
def test_labels_are_found_in_every_kind_of_source(labels, options):
    result = count(labels, **options)
    same(result.counts, np.bincount(LABELS))
    assert (result.imbalance, result.empty) == (4, [2])


def test_the_weights_are_scikit_learns_and_fit_a_loss():
    result = count(Y, size=5)
    assert result.weights.dtype == torch.float32 and result.weights[[2, 4]].tolist() == [0, 0]
    np.testing.assert_allclose(
        result.weights[[0, 1, 3]], compute_class_weight("balanced", classes=np.unique(Y), y=LABELS)
    )
    scores = torch.randn(7, 5)
    means = [torch.nn.functional.cross_entropy(scores[label == Y], Y[label == Y]) for label in (0, 1, 3)]
    torch.testing.assert_close(torch.nn.functional.cross_entropy(scores, Y, result.weights), sum(means) / 3)
    assert type(count(LABELS).weights) is np.ndarray and isinstance(count(Pictures()).weights, torch.Tensor)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (LABELS, np.array(Pictures.classes)),
        (LABELS, {0: "ant", 2: "cat", 4: "eel"}),
        (LABELS, {"eel": 4, "cat": 2}),
        (LABELS, {"4": "eel", "2": "cat"}),
        (DataLoader(Subset(Pictures(), range(7))), None),
    ],
)
def test_names_set_the_classes(labels, names, capsys):
    assert distribution(labels, names=names).empty == [2, 4]
    assert "Empty classes: 2 (cat), 4 (eel)." in capsys.readouterr().out


def test_texts_name_themselves(capsys):
    same(distribution(pd.Series(["dog", "cat", "dog"])).counts, np.array([1, 2]))
    assert "1 dog 2 66.7% 0.75" in " ".join(capsys.readouterr().out.split())


def test_a_categorical_keeps_its_order(capsys):
    result = distribution(pd.Categorical(["low", "high", "low"], ["low", "mid", "high", "extreme"]))
    assert result.counts.tolist() == [2, 0, 1, 0]
    assert re.findall(r"^ *\d +([a-z]+) ", capsys.readouterr().out, re.M) == ["low", "mid", "high", "extreme"]


def test_a_data_sets_classes_are_the_range_to_drop_beyond():
    pictures = Pictures()
    pictures.classes = ("ant", "bee")
    assert count(pictures, out_of_range="drop").counts.tolist() == [2, 1]


def test_one_hot_labels_get_a_warning_and_binary_ones_none(capsys):
    for labels, warned in [
        (torch.eye(4)[Y], True),
        (DataLoader(torch.eye(4)[Y], 2), True),
        (DataLoader(Y % 2, 2), False),
    ]:
        distribution(labels)
        assert ("one-hot" in capsys.readouterr().out) == warned


@pytest.mark.parametrize(
    ("labels", "options", "words"),
    [
        ([0, -1], {}, r"labels\[1\] is -1, but classes start at 0. .*`out_of_range=drop` and `size`"),
        (np.r_[np.zeros(5_000_000), 0.5], {}, r"labels\[5000000\] is 0.5"),
        ([2**63 - 1], {}, "too large for a class"),
        (Pictures(), {"names": ["a", "b"]}, "In item 1, the target is 3, but `names` has 2"),
        (DataLoader(TensorDataset(Y), 3), {"size": 3}, r"In batch 0, the target\[1\] is 3, but `size` is 3"),
        (Stream(), {"target": "label"}, "Did you mean labels"),
        ([0, 255], {"out_of_range": "drop"}, "must know which labels are classes"),
        (pd.Series([0, None]), {}, "dropna"),
        (iter([]), {}, "can be read only once"),
        (iter([0, 9, 1]), {"size": 2}, "make the generator anew"),
        ([{"kind": 1}], {}, "Choose among kind with `target`"),
        (torch.nn.Sequential(torch.nn.ReLU()), {}, "a Dataset or a DataLoader; got a Sequential"),
        (LABELS, {"names": "abcd"}, "must be a list"),
        (LABELS, {"names": {"a", "b"}}, "must be a list"),
        (LABELS, {"out_of_range": "dorp"}, "Did you mean drop"),
        (["cat"], {"names": ["cat"]}, "name themselves"),
        (torch.nn.Linear(1, 1), {}, "got a Linear"),
        (Y.split(2), {}, "4 parts that look alike"),
        (pd.Series(["a", None]), {}, "missing value"),
        (np.ma.array([0, 5], mask=[0, 1]), {}, "masked entries"),
    ],
)
def test_bad_input_names_its_cause(labels, options, words):
    with pytest.raises(dlnb.Error, match=words):
        count(labels, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [0, 1, 3, 33, 50_000])
@pytest.mark.parametrize("name", ["<img src=x onerror=alert(1)>", r"$\wrong$", "猫", "\n", "x" * 999])
def test_the_output_is_bounded_and_names_stay_text(classes, name):
    board = CountBoard()
    board.fold(Counted(Summary(np.arange(classes) ** 3 % 9973, [name] * classes), "finished"))
    bundle = static_output.bundle(board, static_output.picture(board))
    assert "<img src=x" not in bundle["text/html"] and ("image/png" in bundle) == (classes > 1)
    assert len(bundle["text/html"]) < 150_000 and bundle["text/plain"].count("\n") < 16


def test_the_plot_shows_the_counts_and_keeps_a_spike_among_50000_bins():
    (axes,) = count(LABELS).plot().axes
    assert [bar.get_width() for bar in axes.patches] == np.bincount(LABELS).tolist()
    figure = count(np.r_[np.arange(50_000), np.full(999, 31_234)]).plot()
    figure.savefig(io.BytesIO())
    assert figure.axes[0].patches[1].get_data().values.max() == 1000 == figure.axes[1].lines[0].get_ydata()[0]
