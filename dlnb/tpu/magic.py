"""The magics `%%tpu` and `%tpu`."""

import ast
import re
from functools import partial
from typing import Any

from dlnb.core.checks import whole_or_none
from dlnb.core.errors import BadValue
from dlnb.tpu.compiler import local_tpu
from dlnb.ui.magics.magic import PROGRESS, Magic
from dlnb.ui.magics.magic_line import Flag, constants, is_variable, parse

_ABOUT = """
Prove that a Keras model compiles and fits on a TPU, and convert it. No TPU is needed.

    %%tpu [flags]           runs the cell, which builds and compiles the model
    %tpu MODEL [flags]      a model, or the quoted path of a .keras or .h5 file

The report has the real TPU compiler's verdict, and findings that name the layer and the fix.
It is kept in tpu_report. If the cell makes several models, end it with the one that you mean.
The converted model has fit, evaluate, predict, save, sync_to_cpu and shutdown. It runs on the
attached TPU, or else on local devices. From plain Python, use dlnb.tpu.check and convert.
"""
_NAMED = ("auto", "v2-8", "v3-8", "v4-8", "v5e-1", "v5e-4", "v5e-8", "v5p-8", "v6e-1", "v6e-4", "v6e-8", "tpu7x-8")
_FLAGS = (
    Flag("target", "literal", "NAME", "One TPU, or several with commas. Default: this TPU, or v5e-8.", _NAMED),
    Flag("batch_size", "value", "ROWS", "Rows in a step, over all devices. Default: 128 for each device."),
    Flag("sample", "value", "DATA", "x, (x, y) or a dataset, if shapes can't be inferred from the model."),
    Flag("precision", "literal", "bf16", "Compute in bfloat16, with float32 weights and outputs.", ("bf16",)),
    Flag("largest_batch", "switch", "", "Also search for the largest batch that fits."),
    Flag("replicas", "value", "N", "Default: all of the TPU's devices, or one local device."),
    Flag("out", "literal", "NAME", "The variable that gets the converted model. Default: tpu_model."),
    PROGRESS,
)
_REPORT = "tpu_report"
_USAGE = "\nUsage: %tpu MODEL [flags], or %%tpu [flags] above a cell. %tpu? lists the flags."


def _run(shell: Any, line: str, cell: str | None, scope: dict[str, Any] | None) -> Any:
    __tracebackhide__ = True
    from dlnb.tpu.keras_step import accept_model
    from dlnb.ui.magics.cell_code import CellCode

    value, before = None, dict(shell.user_ns)
    if cell is not None:
        with TPU.errors(_USAGE):
            # A flag may name a variable that the cell defines, so only constant flags are checked before it runs.
            known = constants(line, _FLAGS, {*before, *(scope or ()), *re.findall(r"\w+", cell)})
        with TPU.errors():
            _check_options(known)
            accept_model.require()
            source = CellCode(shell, "\n" + cell)
            if source.awaits:
                raise BadValue("A %%tpu cell can't await. Do that in the cell before.")
        value = source.run()
    with TPU.errors(_USAGE):
        names = {**shell.user_ns, **(scope or {})}
        path = re.match(r"\s*([\w./~-]+\.(keras|h5))(?!\S)", line)
        if path and path[1].partition(".")[0] not in names:
            raise BadValue(f"A file's path needs quotes: %tpu {path[1]!r}")
        given, options = parse(line, () if cell is not None else ("MODEL",), _FLAGS, names)
    with TPU.errors():
        _check_options(options)
        model = given[0] if given else _find_model(shell.user_ns, before, shell.transform_cell(cell), value)
        converted = _check_and_convert(shell.user_ns, accept_model.accept(model), options)
    return converted if cell is None else None if accept_model.family(value) else value


def _check_and_convert(names: dict[str, Any], model: Any, options: dict[str, Any]) -> Any:
    from IPython.display import display

    from dlnb.tpu import api, view

    chosen = _targets(options)
    rows = options.get("batch_size", 128 * api.resolve_target(chosen[0]).devices)
    passed = {name: options[name] for name in ("sample", "precision", "largest_batch", "progress") if name in options}
    out, converted = options.get("out", "tpu_model"), None
    try:
        reports = api.check_as_converted(model, chosen, rows, **passed)
    except KeyboardInterrupt as interrupt:
        for name in filter(names.__contains__, (_REPORT, out)):
            interrupt.add_note(f"{name} still has its value from an earlier cell.")
        raise
    names[_REPORT] = reports if len(reports) > 1 else reports[0]
    if all(each.compiles is False and each.fits is None for each in reports):
        words = f"The model is not converted, and {out} is {'unchanged' if out in names else 'not set'}."
    else:
        converted = api.convert(model, replicas=options.get("replicas"), precision=options.get("precision"))
        names[out] = converted
        words = f"{out} is the converted model, on {converted._setup().rstrip('.')}."
    if options.get("progress", True):
        display(view.remark(words), raw=True)
    return converted


def _targets(options: dict[str, Any]) -> list[str]:
    given = options.get("target", "auto")
    return list(given) if isinstance(given, list | tuple) else str(given).split(",")


def _check_options(options: dict[str, Any]) -> None:
    from dlnb.tpu import api

    for name in _targets(options):
        api.resolve_target(name)
    api.is_mixed(options.get("precision"))
    for name in ("batch_size", "replicas"):
        whole_or_none(name, options.get(name))
    if not is_variable(name := options.get("out", "_")):
        raise BadValue(f"`out` takes a variable's name; got {name!r}.")
    if name == _REPORT:
        raise BadValue(f"{_REPORT} gets the report. Choose another `out`.")


def _find_model(names: dict[str, Any], before: dict[str, Any], code: str, value: Any) -> Any:
    """Picks the cell's model: its last value, or else the compiled, outermost model that it made or named."""
    from dlnb.tpu.keras_step import accept_model

    if accept_model.family(value):
        return value
    known = {name: each for name, each in names.items() if not name.startswith("_") and accept_model.family(each)}
    named = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    made = {name: each for name, each in known.items() if before.get(name) is not each}
    found = {id(each): name for name, each in (made or {n: x for n, x in known.items() if n in named}).items()}
    found = {key: name for key, name in found.items() if getattr(known[name], "compiled", False)} or found
    inner = {id(part) for name in found.values() for part in accept_model.layers(known[name])[1:]}
    found = {key: name for key, name in found.items() if key not in inner}
    if not found:
        raise BadValue("The cell made no model that is in a variable. End it with the model, or write %tpu MODEL.")
    if len(found) > 1:
        raise BadValue(
            f"The cell has several models: {', '.join(found.values())}. End it with the name of one, and no semicolon."
        )
    return known[found.popitem()[1]]


TPU = Magic("tpu", _ABOUT, "%%tpu --target v5e-8", ("MODEL",), _FLAGS)


def register(shell: Any) -> None:
    local_tpu.keep_libtpu_offline()
    TPU.register_for_cells(shell, partial(_run, shell))
