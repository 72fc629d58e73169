"""Real architectures, split into stages, train as in the plain loop."""

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import fake_devices
from tests.support.architectures import ARCHITECTURES
from tests.support.plain import assert_same, fit, sgd

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:MatMul8bitLt")]

# None of these keeps a cache of keys and values. One starts as torch.tensor([], device=...), which no fake can place.
ON_FAKE_DEVICES = ["llama-checkpointed", "mamba", "bert", "bart", "vit", "resnet", "timm-swin", "unet-conditioned"]


def assert_trains_in_stages(name, stages, **options):
    architecture = ARCHITECTURES[name]
    (model, data), (reference, same_data) = architecture.build(), architecture.build()
    losses = architecture.plain_loop(reference, same_data)
    if architecture.exact_chunks:
        options["chunks"] = 2
    run = fit(model, data, loss=architecture.loss, optimizer=sgd(model), stages=stages, **options)
    assert run.status == "finished"
    # Where chunks would change the result, `fit` has to find that out by itself.
    assert (run.plan.stages, run.plan.chunks) == (stages, options.get("chunks", 1))
    assert_same(run.losses, losses, architecture.tolerance)
    assert_same(model, reference, architecture.tolerance)


@pytest.mark.parametrize(("stages", "recompute"), [(2, "always"), (4, "never")])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_like_the_plain_loop(name, stages, recompute):
    assert_trains_in_stages(name, stages, recompute=recompute)


@pytest.mark.parametrize("name", ON_FAKE_DEVICES)
def test_no_operation_mixes_the_devices_of_two_stages(name, monkeypatch):
    fake_devices.install(monkeypatch)
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel counts as random but takes no generator, which fakes need.
        assert_trains_in_stages(name, 2, recompute="always", devices=["cpu:0", "cpu:1"])
