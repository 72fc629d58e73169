import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dlnb.pipeline.planning.gradient_sketches import GradientSketches


@given(st.lists(st.integers(1, 40), max_size=3), st.integers(0, 999), st.sampled_from([0, 1e-3, 1]))
def test_the_norm_of_a_difference_is_roughly_kept_even_if_it_is_in_one_entry(shape, seed, error):
    noise = torch.Generator().manual_seed(seed)
    model = nn.ParameterDict({"weight": nn.Parameter(torch.zeros(shape, dtype=torch.float64))})
    first, second = torch.randn(2, *shape, dtype=torch.float64, generator=noise)
    whole, sketches = (first + second).clone(), GradientSketches(model)
    whole.view(-1)[seed % whole.numel()] += error
    with sketches.adding(-1):
        model["weight"].backward(whole)
        assert model["weight"].grad is None
    assert 0.3 < sketches.norms()["weight"] / whole.norm() < 3
    with sketches.adding(1):
        model["weight"].backward(first)
        model["weight"].backward(second)
    assert 0.3 * error <= sketches.norms()["weight"] <= 3 * error + 1e-12
