"""Pads batches and runs them through compiled steps of static shapes, with the same result as on one device."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from dlnb.core.errors import BadValue
from dlnb.tpu.backends.interface import Compiled, Devices
from dlnb.tpu.keras_step import accept_model, host_layers, state_copy
from dlnb.tpu.keras_step.batches import BatchSource
from dlnb.tpu.keras_step.step import Step, leaves, map_leaves, padded, round_up, row_count
from dlnb.tpu.training.steps_per_call import StepsPerCall


class PaddedBatch(NamedTuple):
    program: "Program"
    batch: Any
    real: Any
    rows: int


class Program:
    def __init__(self, compiled: Compiled, predicts: bool, on_tpu: bool) -> None:
        self.compiled, self.predicts, self.steps_per_call = compiled, predicts, StepsPerCall(on_tpu)
        self.loops: dict[int, Callable[[list[Any]], Any]] = {}
        self.is_tested = False  # Whether `_test_padding` has run for this program.


class Runner:
    def __init__(self, step: Step, devices: Devices, note: Callable[[str, bool], None]) -> None:
        self._step, self._devices, self._note = step, devices, note
        self._programs: dict[Any, Program] = {}

    def calls(
        self, kind: str, feed: BatchSource, one_per_call: bool, left: int | None, before: Callable[[int], None]
    ) -> Iterator[tuple[int, int, Any]]:
        """Yields each call's steps, rows and outputs. `left` estimates the steps to come, in later epochs too."""
        done, asked = 0, 1 if kind == "predict" else self._step.model.steps_per_execution
        for program, run in itertools.groupby(self._padded_batches(kind, feed), lambda item: item.program):
            steps_per_call, pending = program.steps_per_call, iter(run)
            while True:
                steps = asked if asked > 1 or one_per_call else steps_per_call.steps(left and left - done, feed.count)
                batches = list(itertools.islice(pending, steps))
                if not batches:
                    break
                for group in [batches] if len(batches) == steps else [[item] for item in batches]:
                    before(done)
                    yield len(group), sum(item.rows for item in group), self._call(program, group)
                    done += len(group)

    def _call(self, program: Program, batches: list[PaddedBatch]) -> Any:
        start, count = time.perf_counter(), len(batches)
        if count == 1:
            outputs = program.compiled.run(batches[0].batch, batches[0].real)
            if program.predicts:
                rows, size = batches[0].rows, len(batches[0].real)
                return map_leaves(lambda each: ops.convert_to_numpy(each)[slice(rows) if rows < size else ...], outputs)
        else:
            if count not in program.loops:
                program.loops[count] = program.compiled.looped(count)
            outputs = program.loops[count]([(item.batch, item.real) for item in batches])
        if program.steps_per_call.is_timing(count):
            self._devices.wait(outputs)
            size = sum(each.nbytes for each in leaves(batches[0].batch))
            program.steps_per_call.add(count, time.perf_counter() - start, size)
        return outputs

    def _padded_batches(self, kind: str, feed: BatchSource) -> Iterator[PaddedBatch]:
        earlier = None
        for given in feed.epoch():
            batch = self._step.prepare(given[:1] if kind == "predict" else given)
            rows, size = row_count(batch), round_up(feed.size, self._devices.count)
            if self._step.is_stateful:
                self._explain("a stateful layer", rows, feed.size, always=True)
                yield PaddedBatch(self._program(kind, batch, split=False), *padded(batch, rows), rows)
                continue
            full, real = padded(batch, size)
            program = self._program(kind, full, split=True)
            limits = program.compiled.limits
            in_doubt = self._devices.slices or (rows < size and not limits.no_padding)
            if in_doubt and not (limits.no_slices or program.is_tested):
                self._test_padding(kind, program, batch, size, earlier)
            if limits.no_slices or (rows < size and limits.no_padding):
                self._explain(limits.no_slices or limits.no_padding, rows, feed.size, bool(limits.no_slices))
                full, real = padded(batch, rows)
                program = self._program(kind, full, split=False)
            earlier = batch
            yield PaddedBatch(program, full, real, rows)

    def _program(self, kind: str, batch: Any, split: bool) -> Program:
        shapes = tuple(None if each is None else (each.shape, each.dtype) for each in tree.flatten(batch))
        key = (kind, split, len(batch), tuple(batch[0]) if isinstance(batch[0], dict) else (), shapes)
        if key not in self._programs:
            if any(map(host_layers.is_text, leaves(batch))):
                raise BadValue(
                    "Strings would reach the device. Give them straight to a TextVectorization or a StringLookup at "
                    "the start of the model, or turn them into numbers in the dataset."
                )
            if kind != "predict":
                self._step.build(batch)
            compiled = self._devices.compile(self._step, kind, batch, split)
            self._programs[key] = Program(compiled, kind == "predict", self._devices.platform == "tpu")
            if self._devices.slices and split and (part := compiled.limits.assumed_mean):
                self._note(f"Each replica runs {part} on its own rows. That is exact only for a mean over rows.", True)
            if len({tuple(each[0][1:] for each in key[-1] if each) for key in self._programs if key[0] == kind}) > 2:
                fix = "Pad them to one length, as TextVectorization's output_sequence_length does."
                self._note(f"Batches differ in shape, and each shape is compiled again. {fix}", True)
        return self._programs[key]

    def _test_padding(self, kind: str, program: Program, batch: Any, size: int, earlier: Any) -> None:
        """Tests whether the user's code mixes the rows of a batch. It doesn't, if two paddings give the same result."""
        limits, program.is_tested = program.compiled.limits, True
        if not self._step.has_own_code():
            return
        rows, paddings = _two_paddings(batch, size, earlier)
        results = []
        for full, real in paddings:
            outputs, changed = self._dry_run(program, full, real)
            if kind == "predict" and any(each.shape[:1] != (size,) for each in outputs):
                limits.no_padding = "an output whose first axis is not the batch"
                return
            results.append([each[:rows] if kind == "predict" else each for each in outputs])
        alike = all(map(np.array_equal, *(leaves(full) for full, _ in paddings)))
        if changed and self._devices.slices:
            limits.no_slices = "a layer that changes state of its own"
        elif limits.no_padding:
            return
        elif alike or changed or not all(np.allclose(a, b, 1e-6, 1e-7, True) for a, b in zip(*results, strict=True)):
            limits.no_padding = "code that may mix the rows of a batch"
            if self._devices.slices and not alike:
                self._note("Some code mixes a batch's rows. In a layer, it sees only one replica's rows.", True)

    def _dry_run(self, program: Program, batch: Any, real: Any) -> tuple[list[Any], bool]:
        """Runs a step and undoes it. Returns its outputs, and whether it changed the state of a user's layer."""
        model = self._step.model
        variables = state_copy.find_all(model, keras.Variable)
        user_layers = [layer for layer in accept_model.layers(model) if not accept_model.is_keras(layer)]
        state = [each for layer in user_layers for each in layer._non_trainable_variables]
        saved, before = (list(map(ops.convert_to_numpy, each)) for each in (variables, state))
        try:
            model.reset_metrics()
            outputs = list(map(ops.convert_to_numpy, leaves(program.compiled.run(batch, real))))
            return outputs, not all(map(np.array_equal, before, map(ops.convert_to_numpy, state)))
        finally:
            self._devices.write(variables, saved)

    def _explain(self, cause: str, rows: int, usual: int, always: bool) -> None:
        if self._devices.count > 1 and (always or rows == usual):
            fix = "" if always else f" Use a batch size that {self._devices.count} divides."
            self._note(f"Every replica runs the whole batch, since {cause} can't be sliced or padded.{fix}", True)
        elif rows < usual:
            self._note(f"A short batch is compiled by itself, since padding would change {cause.rstrip(',')}.", False)


def _two_paddings(batch: Any, size: int, earlier: Any) -> tuple[int, list[Any]]:
    """Returns the number of real rows, and the batch padded in two ways. A full batch loses a row to make room."""
    if row_count(batch) == size:
        earlier, batch = batch, map_leaves(lambda each: each[:-1], batch)
    if earlier is None or [each.shape[1:] for each in leaves(earlier)] != [each.shape[1:] for each in leaves(batch)]:
        earlier = batch
    sources = batch, map_leaves(lambda each: each[-1:], earlier)
    return row_count(batch), [padded(batch, size, source) for source in sources]
