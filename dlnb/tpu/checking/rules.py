"""Turns what a trace shows into findings: what fails or is wasteful on a TPU, and the fix."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from dlnb.core.units import format_size, plural
from dlnb.tpu.backends.interface import Operation
from dlnb.tpu.checking.layer_calls import Call, LayerCalls
from dlnb.tpu.compiler.client import Answer
from dlnb.tpu.compiler.targets import Target
from dlnb.tpu.keras_step import accept_model, host_layers
from dlnb.tpu.keras_step.step import round_up
from dlnb.tpu.report import Finding

_LANES = 128  # The width of a TPU's vector and matrix units.
_ADVICE = {
    "host-op": "A TPU can't do that. Write it with keras.ops, or move it into the dataset's map.",
    "dynamic-shape": (
        "A TPU needs every shape before it runs. Keep the shape, and mask the unwanted values with keras.ops.where."
    ),
    "float64": "A TPU has no float64 in hardware. Use float32.",
    "unsupported": "Rewrite that part with other keras.ops, or move it into the dataset's map.",
}
# Words in the errors that JAX and TensorFlow raise while tracing.
_NEEDS_VALUES = r"NonConcreteBoolean|Concretization|must be static|compile-time constant|[Dd]ynamic (shape|dim)"
_READS_VALUES = r"TracerArrayConversion|has no attribute 'numpy'|symbolic tf.Tensor|to a numpy array"


def finding(kind: str, part: Any, what: str, advice: str = "") -> Finding:
    """`part` is a layer, or words such as "the loss"."""
    name = part if isinstance(part, str) else part.name
    subject = name.capitalize() if isinstance(part, str) else f"{name} ({type(part).__name__})"
    return Finding(kind, name, f"{subject} {what}".rstrip(".") + ".", advice or _ADVICE[kind])


def in_graph(operations: Iterable[Operation], layer_calls: LayerCalls, model: Any) -> Iterator[Finding]:
    for each in operations:
        if (part := layer_calls.owner_of(each.scope)) is not None or each.kind != "float64":
            yield finding(each.kind, part or model, each.what)


def in_settings(model: Any, moved: list[Any]) -> Iterator[Finding]:
    inside = {id(each) for layer in moved for each in accept_model.layers(layer)}
    for layer in moved:
        advice = "Nothing to change: the converted model runs it in the input pipeline."
        yield finding("host-op", layer, "can't run on a TPU, and was left out of the step", advice)
    for layer in accept_model.layers(model)[1:]:
        if layer.compute_dtype == "float64" and not layer._layers:
            yield finding("float64", layer, "has the dtype float64")
        if isinstance(layer, host_layers.TABLES) and id(layer) not in inside:
            advice = "Put it before every layer that has weights, in the outermost model, or into the dataset's map."
            yield finding("host-op", layer, "works on strings or tables in the middle of the model", advice)
        if isinstance(layer, keras.layers.TextVectorization):
            config = layer.get_config()
            if config["output_mode"] == "int" and not config["output_sequence_length"]:
                what = "pads each batch to its own longest text, and each new length is compiled again"
                yield finding("dynamic-shape", layer, what, "Give it an output_sequence_length.")


def unfixed_length(name: str, shape: tuple[Any, ...]) -> Finding:
    advice = "Give the Input a fixed shape and pad the data to it, or pass a sample of the one size that you train on."
    return Finding("dynamic-shape", name, f"{name} has the shape {shape}, and each new size is compiled again.", advice)


def raised(error: BaseException, part: Any) -> Finding:
    text = f"{type(error).__name__}: {error}"
    if unknown := re.search(r"XLA_CPU_JIT: (\w+)", text):
        return finding("unsupported", part, f"uses {unknown[1]}, which XLA can't compile")
    message, summary = text.split("Arguments received")[0], summarise(text)
    if re.search(_NEEDS_VALUES, message):
        return finding("dynamic-shape", part, f"needs a tensor's values to know a shape or a branch: {summary}")
    if re.search(_READS_VALUES, message):
        return finding("host-op", part, f"takes a tensor's values into Python: {summary}")
    return finding("unsupported", part, f"can't be traced: {summary}")


def summarise(text: str) -> str:
    text = re.sub(r"\x1b\[\d+m|Exception encountered when calling \S+|dlnb\d+_/?", "", text)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    first = " ".join(lines[:2]) if lines and lines[0].endswith(":") else "".join(lines[:1])
    first = re.sub(r"\s+", " ", re.sub(r" on XLA_CPU_JIT|\(No registered.*|in graph \S+ ", "", first))
    return first if len(first) <= 220 else f"{first[:220]}…"


def padding(calls: list[Call], target: Target, rows: int) -> Iterator[Finding]:
    """Finds widths that leave much of the matrix unit idle. The output's width is exempt, since the task fixes it."""
    products = [(call, width) for call in calls if (width := _width(call.layer))]
    costs = [_products(call) for call, _ in products]
    last = {each.shape[-1] for each in calls[-1].outputs if each.shape} if calls else set()
    wastes = []
    for (call, width), cost in zip(products, costs, strict=True):
        wide = round_up(width, _LANES)
        # A narrow convolution wastes nothing, since the compiler fills the lanes with its batch.
        if width < 0.8 * wide and width not in last and (width > _LANES or not hasattr(call.layer, "filters")):
            wastes.append((cost * (wide / width - 1), call.layer, width, wide))
    total = sum(costs) + sum(waste for waste, *_ in wastes)
    for waste, layer, width, wide in sorted(wastes, key=lambda each: -each[0])[:3]:
        if waste > 0.05 * total:
            what = f"is {width} wide, which is padded to {wide}, so {1 - width / wide:.0%} of its products are wasted"
            fewer = f", and one of {wide - _LANES} would cost less" if wide > _LANES else ""
            yield finding("padding", layer, what, f"A width of {wide} would cost the same{fewer}.")
    if (each := -(-rows // target.devices)) % 8 and each < 32:
        padded = round_up(each, 8)
        evidence = f"Each device gets {plural(each, 'row')}, padded to {padded}."
        yield Finding("padding", None, evidence, f"A batch size of {padded * target.devices} would fill them.")


def uneven(rows: int, target: Target) -> Iterator[Finding]:
    if rows % (count := target.devices):
        sizes = [str(size) for size in (rows // count * count, round_up(rows, count)) if size]
        evidence = f"{count} devices can't share {rows} rows evenly, so each batch is padded to {sizes[-1]}."
        yield Finding("uneven-batch", None, evidence, f"Use a batch size of {' or '.join(sizes)}.")


def too_large(answer: Answer, calls: list[Call], target: Target, mixed: bool) -> Finding:
    excess = (answer.need or 0) - target.capacity
    more = f"{format_size(excess)} " if excess > 0 else ""
    evidence = f"A device needs {more}more than its {format_size(target.capacity)}."
    leaves = [call for call in calls if not call.layer._layers] or calls
    if not leaves:
        return Finding("out-of-memory", None, evidence, "Use a smaller batch.")
    sizes = [sum(math.prod(each.shape) * 4 for each in call.layer.weights) for call in leaves]
    if 3 * sum(sizes) > sum(call.bytes for call in leaves) / target.devices:
        size, call = max(zip(sizes, leaves, strict=True), key=lambda each: each[0])
        evidence += f" The most weights are in {call.name}, {format_size(size)}, and each device holds all of them."
        advice = "Use a smaller model, an optimizer with less state such as Adafactor, or a TPU with more memory."
    else:
        call = max(leaves, key=lambda call: call.bytes)
        evidence += f" The largest output is that of {call.name}, {format_size(call.bytes / target.devices)} a device."
        advice = f"Use a smaller batch{', bf16 precision' * (not mixed)}, or a target with more devices."
    return Finding("out-of-memory", call.name, evidence, advice)


def _width(layer: Any) -> int:
    kinds = (keras.layers.Dense, keras.layers.RNN)
    width = getattr(layer, "units", 0) if isinstance(layer, kinds) else getattr(layer, "filters", 0)
    return width if isinstance(width, int) else 0


def _products(call: Call) -> int:
    """Estimates a layer's multiplications, as if each weight were used once at each position of the input."""
    first = call.args[0] if isinstance(call.layer, keras.layers.RNN) and call.args else call.outputs[0]
    return sum(math.prod(each.shape) for each in call.layer.weights) * math.prod(n or 1 for n in first.shape[:-1])
