import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dlnb.pipeline.model.index_check import IndexCheck
from tests.support import zoo
from tests.support.plain import assert_same, fit, sgd

CALLS = {
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[:, i],
    "after a mask": lambda x, i: x[None].expand(2, 3, 5)[torch.eye(2, 3).bool(), i],
    "assignment": lambda x, i: x.__setitem__(i, 1.0),
    "index_select": lambda x, i: x.index_select(-1, i),
    "index_add": lambda x, i: x.index_add_(0, i, x[:2].clone()),
    "index_fill": lambda x, i: x.index_fill(1, i, 0),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
    "take": lambda x, i: x.take(i * 3),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i, ignore_index=-2, reduction="sum"),
    "cross_entropy by token": lambda x, i: F.cross_entropy(x[None, :, :2], i[None], ignore_index=4, reduction="sum"),
}


@pytest.mark.parametrize("name", CALLS)
@given(st.lists(st.integers(-6, 6), min_size=2, max_size=2))
def test_it_refuses_just_what_the_cpu_does(name, index):
    def call():
        return CALLS[name](torch.arange(15.0).view(3, 5), torch.tensor(index))

    try:
        expected = call()
    except (IndexError, RuntimeError):
        with pytest.raises(IndexError, match=", in aten::"), IndexCheck():
            call()
    else:
        with IndexCheck():
            assert_same(call(), expected)


def test_it_lets_narrow_and_nested_indices_pass():
    scores, labels = torch.randn(2, 256), torch.tensor([3, 200], dtype=torch.uint8)
    nested = torch.nested.nested_tensor([torch.tensor([0, 1]), torch.tensor([1])], layout=torch.jagged)
    with IndexCheck():
        loss, rows = F.cross_entropy(scores, labels), F.embedding(nested, scores)
    assert_same((loss, rows.values()), (F.cross_entropy(scores, labels), scores[[0, 1, 1]]))


class Partners(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, partner):
        for layer in self.layers:
            x = layer(x + x[partner]).tanh()
        return x.square().mean()


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("partner", [[5, 4, 3, 2, 1, 0], [0, 5, 5, 5, 5, 5]])
def test_a_batch_whose_rows_point_at_each_other_trains_whole(device, partner):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    data = [{"x": torch.randn(6, 6).double(), "partner": torch.tensor(partner)} for _ in range(2)]
    (reference := Partners().double()).load_state_dict((model := Partners().double()).state_dict())
    run = fit(model, data, loss=None, optimizer=sgd(model), devices=device, stages=2)
    assert_same(run.losses, zoo.own_loop(reference, data))
    assert_same(model, reference)
