"""Ranks train with the values that the kernel's modules have. The oracle is the plain loop, in the kernel."""

import copy
import functools
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb
from dlnb.pipeline.distributed.protocol import torch_settings
from tests.support.counting import in_new_python
from tests.support.modules import written
from tests.support.plain import Apply, assert_same, batches, fit, mlp, plain_loop, sgd
from tests.support.plain import assert_trains_like_the_plain_loop as check
from tests.support.ranks import LINE

pytestmark = [pytest.mark.usefixtures("processes"), pytest.mark.filterwarnings("ignore:With . chunks")]
DATA = batches(*[9] * 4)
# No value here changes the loss of the first step.
LAYERS = """
import torch

SCALE = 1.0
OPTIONS = {"scale": 1.0}
NOISE = torch.rand((), generator=torch.Generator().manual_seed(torch.Generator().seed())) + 1

def bend(gradient):
    return gradient

class Scaled(torch.autograd.Function):
    gain = 1.0

    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        return bend(gradient) * SCALE * OPTIONS["scale"] * Scaled.gain * NOISE

class Layer(torch.nn.Module):
    def forward(self, value):
        return Scaled.apply(value)

class Descent(torch.optim.SGD):
    pace = 1.0

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad.mul_(self.pace)
        super().step()
"""


@pytest.fixture(scope="module")
def layers(tmp_path_factory, warm_ranks):
    with written(tmp_path_factory.mktemp("layers"), own_layers=LAYERS) as (layers,):
        warm_ranks.end()  # Ranks that started earlier don't have the folder on their path.
        yield layers
        warm_ranks.end()


CHANGES = {
    "nothing": lambda layers, patch: None,
    "a number": lambda layers, patch: patch.setattr(layers, "SCALE", 2.0),
    "an entry": lambda layers, patch: patch.setitem(layers.OPTIONS, "scale", 2.0),
    "a function": lambda layers, patch: patch.setattr(layers, "bend", lambda gradient: -gradient),
    "a class attribute": lambda layers, patch: patch.setattr(layers.Scaled, "gain", 2.0),
    "the optimizer's class": lambda layers, patch: patch.setattr(layers.Descent, "pace", 2.0),
    "a method of torch's": lambda layers, patch: patch.setattr(
        nn.Tanh, "forward", functools.wraps(nn.Tanh.forward)(lambda self, x: x + (x.tanh() - x).detach())
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_only_the_backward_pass_or_the_update_shows(layers, monkeypatch, change):
    CHANGES[change](layers, monkeypatch)
    check(mlp(layers.Layer()), DATA, optimizer=lambda model: layers.Descent(model.parameters(), 0.1), stages=2)


@pytest.mark.parametrize("by", ["callback", "loading"])
def test_a_change_during_the_run(layers, monkeypatch, by):
    scale = [1.0]

    def data():
        for step, batch in enumerate(DATA):
            turn(step)
            yield batch

    def turn(step):
        layers.SCALE = scale[0] = 1.0 + step % 2

    monkeypatch.setattr(layers, "SCALE", 1.0)
    model = mlp(layers.Layer(), Apply(lambda value: value * (scale[0] if by == "callback" else 1)))
    reference = copy.deepcopy(model)
    plain_loop(reference, data(), F.cross_entropy, sgd(reference))
    turn(0)
    callbacks = [lambda run, logs: turn(logs["step"])] if by == "callback" else []
    fit(model, DATA if callbacks else data(), optimizer=sgd(model), callbacks=callbacks, stages=2, chunks=1)
    assert_same(model, reference)


def test_a_global_hook_and_torchs_settings():
    def hook(layer, inputs, output):
        gain = 1 if torch.backends.cuda.flash_sdp_enabled() else 2
        return gain * output - (gain - 1) * output.detach() if isinstance(layer, nn.Tanh) else None

    with (
        nn.modules.module.register_module_forward_hook(hook),
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
    ):
        check(mlp(), DATA, stages=2)


def test_every_setting_can_be_adopted():
    code = """
    import torch
    from dlnb.pipeline.distributed.protocol import torch_settings as settings
    before = settings.read()
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.allow_tf32 = torch.backends.mkldnn.enabled = False
    torch.autograd.set_detect_anomaly(True)
    changed = settings.read()
    settings.adopt(before)
    assert settings.read() == before and torch.ones(1).dtype == torch.float32 and torch.backends.mkldnn.enabled
    settings.adopt(changed)
    print(settings.read() == changed, torch.is_deterministic_algorithms_warn_only_enabled(), torch.is_anomaly_enabled())
    """
    assert in_new_python(code) == "True True True"
    assert {"dtype", "flash attention", "cudnn.enabled", "fast path"} <= torch_settings.read().keys()


def test_what_cannot_be_matched_is_refused_by_name(layers):
    model, file = mlp(layers.Layer()), Path(layers.__file__)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(dlnb.Error, match=r"own_layers\.OPTIONS.*lock.*threads"):
        patch.setitem(layers.OPTIONS, "lock", threading.Lock())
        fit(model, DATA, stages=2)
    try:
        file.write_text("# Lines may move.\n" + LAYERS.replace("return gradient", "return 0"))
        with pytest.raises(dlnb.Error, match=r"own_layers\.bend was edited.*importlib.reload\(own_layers\)"):
            fit(model, DATA, stages=2)
    finally:
        file.write_text(LAYERS)
    assert_same(model, mlp(layers.Layer()), 0)


def test_a_detached_run(layers, monkeypatch, tmp_path):
    def gain(value):
        return value * (1 if torch.backends.cuda.flash_sdp_enabled() else 2)

    monkeypatch.undo()  # The cluster starts its own ranks.
    monkeypatch.setattr(layers, "SCALE", 2.0)
    model, reference = (mlp(layers.Layer(), Apply(gain)) for _ in range(2))
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), dlnb.workers.local(1, name="changed") as cluster:
        plain_loop(reference, DATA, F.cross_entropy, sgd(reference))
        options = {"on": cluster, "background": True, "save": tmp_path / "saved", "stages": 1}
        dlnb.fit(model, DATA, optimizer=sgd(model), **options, **LINE).wait()
    assert_same(model, reference)
