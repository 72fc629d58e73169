"""Runs the TPU compiler, or XLA's for CPUs, as a script in its own process.

It answers each line of its input with one line.
A request names a StableHLO module for one device, from either backend. The module is compiled with its batch divided
among the target's devices. All use of JAX's unstable interfaces is here, and is tested with JAX 0.7 and 0.10. If one
of them changes, the answer is "unavailable", and the report says "not checked".
"""

import json
import math
import os
import queue
import re
import sys
import threading
from pathlib import Path
from typing import Any

_TYPES = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}


def devices(topology: str, count: int) -> list[Any]:
    import jax
    import jax.extend
    from jax.experimental import topologies

    if topology == "cpu":
        if jax.config.jax_num_cpu_devices < count:
            jax.extend.backend.clear_backends()  # JAX fixes the number of devices when it starts.
            jax.config.update("jax_num_cpu_devices", count)
        return list(jax.devices("cpu")[:count])
    joined = {"chip_config_name": "megacore"} if topology.startswith("v4:") else {}  # A rented v4 joins its cores.
    return list(topologies.get_topology_desc(topology, "tpu", **joined).devices[:count])


def build(text: str, batch_arguments: int, found: list[Any]) -> dict[str, Any]:
    import jax
    import jax.extend
    import numpy as np
    from jax.extend.mlir import ir
    from jax.interpreters import mlir
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    # The compiler doesn't accept TensorFlow's copy operations. They change nothing, so a conversion can replace them.
    text = re.sub(r"\bmhlo\.copy (%[\w#]+) : (tensor<\S*>)", r"stablehlo.convert \1 : \2", text)
    text = re.sub(r"\bmhlo\.copy (%[\w#]+) (\{.*\}) :", r"stablehlo.convert \1 :", text)

    def aval(kind: Any) -> Any:
        name = str(kind.element_type)
        name = _TYPES.get(name) or re.sub(r"^ui", "uint", re.sub(r"^i", "int", re.sub(r"^f", "float", name)))
        return jax.core.ShapedArray(tuple(kind.shape), jax.numpy.dtype(name))

    with mlir.make_ir_context():
        signature = ir.SymbolTable(ir.Module.parse(text).operation)["main"].type
        inputs, outputs = (
            [aval(ir.RankedTensorType(each)) for each in side] for side in (signature.inputs, signature.results)
        )

    def lower(context: Any, *operands: Any) -> Any:
        module = ir.Module.parse(text)
        results = list(ir.SymbolTable(module.operation)["main"].type.results)
        name = mlir.merge_mlir_modules(
            context.module_context.module, "step", module, context.module_context.symbol_table
        )
        attributes = {"callee": ir.FlatSymbolRefAttr.get(name)}
        return list(ir.Operation.create("func.call", results, list(operands), attributes).results)

    step = jax.extend.core.Primitive("step")
    step.multiple_results = True
    step.def_abstract_eval(lambda *_: outputs)
    mlir.register_lowering(step, lower)
    mesh = Mesh(np.array(found), ("batch",))
    whole, divided = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    specs = [
        jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=divided if number < batch_arguments else whole)
        for number, each in enumerate(inputs)
    ]
    state = tuple(range(batch_arguments, len(specs)))
    compiled = jax.jit(step.bind, out_shardings=whole, donate_argnums=state).lower(*specs).compile()
    memory = compiled.memory_analysis()
    parts = ("argument_size", "output_size", "temp_size", "generated_code_size")
    return {
        "memory": sum(getattr(memory, f"{part}_in_bytes") for part in parts) - memory.alias_size_in_bytes,
        "state": sum(math.prod(each.shape) * each.dtype.itemsize for each in inputs[batch_arguments:]),
        "flops": (compiled.cost_analysis() or {}).get("flops", 0),
    }


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        found = devices(request["topology"], request["devices"])
    except Exception as error:
        return {"unavailable": f"The compiler can't describe this target: {error}"}
    import jax

    try:
        return build(Path(request["path"]).read_text("utf-8"), request["batch_arguments"], found)
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error)[:20_000]}
    except Exception as error:
        return {"unavailable": f"JAX {jax.__version__} can't hand this step to the compiler: {error}"}


def main() -> None:
    answers, requests = os.fdopen(os.dup(1), "w"), queue.SimpleQueue[str]()
    os.dup2(2, 1)  # The compiler's own output must not get among the answers.

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # The kernel is gone, perhaps in the middle of a compilation.

    threading.Thread(target=listen, daemon=True).start()
    while True:
        print(json.dumps(answer(json.loads(requests.get()))), file=answers, flush=True)


if __name__ == "__main__":
    main()
