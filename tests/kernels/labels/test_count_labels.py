import io
import re
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_class_weight
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import dlnb
from dlnb.kernels.labels.count_labels import distribution
from dlnb.kernels.labels.summary import Counted, Summary
from dlnb.kernels.labels.view import CountBoard
from dlnb.ui.drawing import static_output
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
        ([X.long(), Y], {}),
        (DataLoader([([9, 9], [label, -100]) for label in LABELS], 2), {}),
        (DataLoader([(X, {"labels": Y[:3]}), (X, {"labels": Y[3:]})], 2, collate_fn=lambda b: tuple(zip(*b))), {}),  # noqa: B905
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


class Flowing(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


COLLATES = {"default": None, "list": list, "tuple": tuple, "same": lambda items: items}
COLLATES |= {"zipped": lambda items: list(zip(*items, strict=True)), "last": lambda items: [each[-1] for each in items]}


@settings(max_examples=300)
@given(
    st.sampled_from(["bare", "pair", "triple", "list", "dict"]),
    st.sampled_from(["number", "text", "tokens", "mask", "ragged"]),
    st.sampled_from([*COLLATES, "no loader", "plain lists"]),
    st.integers(1, 4),
    st.booleans(),
    st.integers(0, 99),
)
def test_any_loader_is_counted_rightly_or_refused_with_the_flag(form, kind, collate, size, flows, seed):
    random = np.random.default_rng(seed)
    shapes = {"number": (), "text": (), "tokens": (3,), "mask": (3, 3)}
    drawn = [random.integers(2, 6, shapes.get(kind, (2, 1 + n % 3))) for n in range(7)]
    as_given = {"number": int, "text": lambda each: f"class {each}", "tokens": np.ndarray.tolist}.get(
        kind, torch.tensor
    )
    labels, inputs = list(map(as_given, drawn)), torch.full((3, 3), 9)
    items = {
        "bare": labels,
        "pair": [(inputs, each) for each in labels],
        "triple": [(inputs, inputs, each) for each in labels],
        "list": [[inputs, each] for each in labels],
        "dict": [{"input": inputs, "label": each} for each in labels],
    }[form]
    has_parts = form in ("pair", "triple", "list")
    assume(has_parts or collate not in ("zipped", "last"))
    assume(not (kind == "ragged" and collate == "default"))
    if collate == "plain lists":
        assume(form == "bare")
        source = [items[start : start + size] for start in range(0, 7, size)]
    elif collate == "no loader":
        source = iter(items)
    else:
        source = DataLoader(Flowing(items) if flows else items, size, collate_fn=COLLATES[collate])
    try:
        result = count(source)
    except dlnb.Error as error:
        is_plain = form in ("pair", "dict") and not flows
        assert "`target" in str(error) and not is_plain
    else:
        expected = np.bincount(np.concatenate([each.ravel() for each in drawn]))
        assert result.counts.tolist() == (expected[expected > 0] if kind == "text" else expected).tolist()


@pytest.mark.parametrize("size", [2, 3, 7])
def test_every_mask_of_a_batch_that_is_a_plain_list_counts(size):
    masks = [torch.full((2, 1 + number), label) for number, label in enumerate(LABELS)]
    expected = torch.cat(masks, 1).flatten().bincount().tolist()
    for collate in (list, lambda items: items):
        assert count(DataLoader(masks, size, collate_fn=collate)).counts.tolist() == expected
    batches = [masks[start : start + size] for start in range(0, 7, size)]
    with pytest.raises(dlnb.Error, match=f"list of {size} parts.*`target=lambda item: item`"):
        count(batches)
    assert count(batches, target=lambda item: item).counts.tolist() == expected


def test_a_streams_batch_that_is_a_tuple_of_masks_is_not_taken_for_inputs_and_labels():
    masks = Flowing([torch.full((2, 2), number % 3) for number in range(6)])
    loader = DataLoader(masks, 3, collate_fn=lambda items: tuple(items))
    with pytest.raises(dlnb.Error, match="tuple of 3 parts.*`target=lambda item: item`"):
        count(loader)
    assert count(loader, target=lambda item: item).counts.tolist() == [8, 8, 8]
    pairs = DataLoader(masks, 3, collate_fn=lambda items: (torch.stack(items) + 5, torch.stack(items)))
    assert count(pairs).counts.tolist() == [8, 8, 8]


@pytest.mark.parametrize("source", [iter, lambda items: DataLoader(items, 2), lambda items: DataLoader(Flowing(items))])
def test_texts_from_a_loader_are_numbered_alphabetically(source):
    result = count(source([(0.5, Pictures.classes[4 - label]) for label in LABELS]))
    assert (result.names, result.counts.tolist()) == (["bee", "dog", "eel"], [4, 1, 2])


def test_the_result_has_the_names():
    class Worded(Pictures):
        classes = ("eel", "dog", "cat", "bee", "ant")

        def __getitem__(self, index):
            return 0.5, self.classes[LABELS[index]]

    result = count(DataLoader(Worded(), 3))
    assert (result.names, result.counts.tolist()) == (list(Worded.classes), [2, 1, 0, 4, 0])
    assert count(Pictures()).names == list(Pictures.classes) and count(LABELS).names is None
    assert count([0], names=["a"], size=2).names == ["a", ""]


@pytest.mark.parametrize(
    ("labels", "options", "names", "counts"),
    [
        (pd.Categorical([10, 20, 20]), {}, ["10", "20"], [1, 2]),
        (pd.Series([1, 3, None, 3], dtype="category"), {}, ["1", "3"], [1, 2]),
        (pd.Categorical([-1, 1, 1], [1, 0, -1]), {}, ["1", "0", "-1"], [2, 0, 1]),
        (pd.Categorical([0, 100]), {}, ["0", "100"], [1, 1]),
        (pd.Categorical([0, 1, None], range(3)), {}, ["0", "1", "2"], [1, 1, 0]),
        (pd.Categorical([1, 2]), {"size": 3}, None, [0, 1, 1]),
        ([{"y": pd.Categorical([label], [20, 10])} for label in (10, 20, 20)], {}, ["20", "10"], [2, 1]),
    ],
)
def test_a_categoricals_classes_are_its_categories(labels, options, names, counts):
    result = count(labels, **options)
    assert (result.names, result.counts.tolist()) == (names, counts)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (torch.eye(4)[Y], {}),
        (DataLoader(torch.eye(4)[Y], 2), {}),
        (DataLoader([(0.5, row) for row in torch.eye(4)[Y].tolist()], 2), {}),
        (Subset(TensorDataset(X, torch.eye(4)[Y]), range(7)), {}),
        (torch.eye(4)[Y].T[None, :, :, None], {"size": 4}),
        (torch.eye(4)[Y].tolist(), {"size": 4}),
    ],
)
def test_one_hot_labels_are_counted_by_class(labels, options, capsys):
    assert distribution(labels, **options).counts.tolist() == np.bincount(LABELS).tolist()
    assert "one-hot" in capsys.readouterr().out


def test_binary_masks_are_not_one_hot(capsys):
    masks, lines = torch.zeros(5, 8, 8), torch.eye(8).expand(5, 8, 8)
    masks[:, :2, :4] = 1  # As many ones as rows.
    for labels, options in [(masks, {}), (DataLoader(masks, 2), {}), (list(masks), {}), (lines, {"size": 2})]:
        assert distribution(labels, **options).counts.tolist() == [280, 40]
    assert "one-hot" not in capsys.readouterr().out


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
        (iter([0, 9, 1]), {"size": 2}, "make the generator again"),
        ([{"kind": 1}], {}, "Choose among kind with `target`"),
        (torch.nn.Sequential(torch.nn.ReLU()), {}, "a Dataset or a DataLoader; got a Sequential"),
        (LABELS, {"names": "abcd"}, "must be a list"),
        (LABELS, {"names": {"a", "b"}}, "must be a list"),
        (LABELS, {"out_of_range": "dorp"}, "Did you mean drop"),
        (["cat"], {"names": ["cat"]}, "are the class names"),
        (torch.nn.Linear(1, 1), {}, "got a Linear"),
        (Y.split(2), {}, "4 parts that look alike"),
        (Y.split(4), {}, "2 parts that look alike"),
        (TensorDataset(X, Y, torch.arange(7)), {}, "both part 1 and the last part.*`target=1`"),
        (DataLoader([(X, 1, "a.png")] * 3, 2), {}, "both part 1 and the last part"),
        ([(1, "A sentence.")], {}, "both part 0 and the last part"),
        ([["A sentence.", "good"]], {}, "list of 2 parts"),
        ([(X, 1), (X, 1, 2)], {}, "first item has 2 parts and item 1 has 3"),
        (iter(["cat", 1]), {}, "some labels are strings and some numbers"),
        (["cat", float("nan")], {}, "missing value"),
        (["cat", "dog"], {"size": 1}, "over 1 different strings"),
        (torch.eye(8).expand(5, 8, 8), {}, "If they are one-hot, pass `size=8`.*zeros and ones, pass `size=2`"),
        (pd.Series(["a", None]), {}, "missing value"),
        (np.ma.array([0, 5], mask=[0, 1]), {}, "masked entries"),
    ],
)
def test_bad_input_names_its_cause(labels, options, words):
    with pytest.raises(dlnb.Error, match=words):
        count(labels, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [0, 1, 3, 33, 50_000])
@pytest.mark.parametrize("name", ["<img src=x onerror=alert(1)>", r"$\wrong$", "猫", "\n", "x" * 999])
def test_the_output_is_bounded_and_names_stay_text(classes, name):
    board = CountBoard()
    board.apply(Counted(Summary(np.arange(classes) ** 3 % 9973, [name] * classes), "finished"))
    bundle = static_output.bundle(board, static_output.picture(board))
    assert "<img src=x" not in bundle["text/html"] and ("image/png" in bundle) == (classes > 1)
    assert len(bundle["text/html"]) < 150_000 and bundle["text/plain"].count("\n") < 16


def test_the_plot_shows_the_counts_and_keeps_a_spike_among_50000_bins():
    (axes,) = count(LABELS).plot().axes
    assert [bar.get_width() for bar in axes.patches] == np.bincount(LABELS).tolist()
    figure = count(np.r_[np.arange(50_000), np.full(999, 31_234)]).plot()
    figure.savefig(io.BytesIO())
    assert figure.axes[0].patches[1].get_data().values.max() == 1000 == figure.axes[1].lines[0].get_ydata()[0]
