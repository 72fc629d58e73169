"""Real architectures, split into stages, train as in the plain loop."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from tests.support import fake_devices
from tests.support.architectures import ARCHITECTURES, FLOAT32
from tests.support.plain import assert_same, fit, sgd

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:MatMul8bitLt")]

# None of these keeps a cache of keys and values. One starts as torch.tensor([], device=...), which no fake can place.
ON_FAKE_DEVICES = ["llama-checkpointed", "mamba", "bert", "bart", "vit", "resnet", "timm-swin", "unet-conditioned"]


def assert_trains_in_stages(name, stages, plain_device="cpu", **options):
    architecture = ARCHITECTURES[name]
    # Some float64 models compute a part in float32, which a CPU and a GPU round differently.
    tolerance = architecture.tolerance if plain_device == "cpu" else FLOAT32
    (model, data), (reference, same_data) = architecture.build(), architecture.build()
    same_data = tree_map_only(torch.Tensor, lambda each: each.to(plain_device), same_data)
    for layer in reference.modules():
        if getattr(weight := getattr(layer, "weight", None), "SCB", None) is not None:
            layer.to(plain_device)
            weight = layer.weight  # bitsandbytes leaves the scales of a weight that is already quantized behind.
            weight.CB, weight.SCB = weight.data, weight.SCB.to(plain_device)
    losses = architecture.plain_loop(reference.to(plain_device), same_data)
    if architecture.exact_chunks:
        options["chunks"] = 2
    run = fit(model, data, loss=architecture.loss, optimizer=sgd(model), stages=stages, **options)
    assert run.status == "finished"
    # Where chunks would change the result, `fit` has to find that out by itself.
    assert (run.plan.stages, run.plan.chunks) == (stages, options.get("chunks", 1))
    assert_same(run.losses, losses, tolerance)
    assert_same(model, reference, tolerance)


@pytest.mark.parametrize(("stages", "recompute"), [(2, "always"), (4, "never")])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_like_the_plain_loop(name, stages, recompute):
    assert_trains_in_stages(name, stages, recompute=recompute)


@pytest.mark.parametrize("name", ON_FAKE_DEVICES)
def test_no_operation_mixes_the_devices_of_two_stages(name, monkeypatch):
    fake_devices.install(monkeypatch)
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel counts as random but takes no generator, which fakes need.
        assert_trains_in_stages(name, 2, recompute="always", devices=["cpu:0", "cpu:1"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("first", ["cuda:0", "cpu"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_on_a_gpu(name, first):
    if first == "cpu" and ARCHITECTURES[name].quantized:
        pytest.skip("bitsandbytes rounds differently on a CPU.")
    assert_trains_in_stages(name, 2, "cuda:0", recompute="always", devices=[first, "cuda:0"])
