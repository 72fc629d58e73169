"""The public functions `check` and `convert`. They import Keras only after checking their other arguments."""

from typing import TYPE_CHECKING, Any

from dlnb.core.checks import whole, whole_or_none
from dlnb.core.errors import BadValue, one_of
from dlnb.tpu.compiler import local_tpu, targets
from dlnb.tpu.keras_step import accept_model

if TYPE_CHECKING:
    from dlnb.tpu.training.converted_model import Converted

_MIXED = {"bf16": True, "bfloat16": True, "mixed_bfloat16": True, "float32": False, "fp32": False}


def check(
    model: Any,
    target: str | list[str] | tuple[str, ...] = "auto",
    *,
    batch_size: int,
    sample: Any = None,
    largest_batch: bool = False,
    progress: bool | str = True,
) -> Any:
    """Compile a model's training step with the real TPU compiler, which needs no TPU, and report on it.

    Args:
        model: A built and compiled Keras 3 model, or the path of a .keras or .h5 file.
        target: Such as "v5e-8". "auto" is the attached TPU, or else v5e-8. A list gives a report for each.
        batch_size: Rows in a step, over all devices.
        sample: Some data, as x, (x, y) or a dataset, if shapes and types can't be inferred from the model.
        largest_batch: Also search for the largest batch that fits, which takes several compilations.
        progress: True for the live view, "plain" for one without widgets, or False for none.
    """
    return check_as_converted(model, target, batch_size, sample, None, largest_batch, progress)


def check_as_converted(
    model: Any,
    target: Any,
    batch_size: int,
    sample: Any = None,
    precision: str | None = None,
    largest_batch: bool = False,
    progress: bool | str = True,
) -> Any:
    """`check` with a `precision`, so that `%%tpu` reports on the same model that it then converts."""
    batch_size = whole("batch_size", batch_size)
    several = isinstance(target, list | tuple)
    chosen = [resolve_target(name) for name in (target if several else [target])]
    if not chosen:
        raise BadValue("`target` is empty. Name a target, such as v5e-8.")
    mixed, accepted = is_mixed(precision), accept_model.accept(model)
    from dlnb.tpu.checking.run_check import Request, run

    reports = run(accepted, Request(batch_size, sample, mixed, bool(largest_batch)), chosen, progress)
    return reports if several else reports[0]


def convert(model: Any, *, replicas: int | None = None, precision: str | None = None) -> "Converted":
    """Replicate a model over the attached TPU, or else over local devices. The model itself stays as it is.

    Args:
        model: A built and compiled Keras 3 model, or the path of a .keras or .h5 file.
        replicas: Default: all of the TPU's devices, or one local device.
        precision: "bf16" computes in bfloat16, with float32 weights and outputs.
    """
    replicas = whole_or_none("replicas", replicas)
    mixed, accepted = is_mixed(precision), accept_model.accept(model)
    from dlnb.tpu.training.converted_model import Converted

    return Converted(accepted, replicas, mixed)


def resolve_target(name: Any) -> targets.Target:
    if name == "auto":
        tpu = local_tpu.find()
        name = (tpu and tpu.name) or targets.DEFAULT
    return targets.find(name)


def is_mixed(precision: Any) -> bool:
    return precision is not None and _MIXED[one_of("precision", precision, _MIXED)]
