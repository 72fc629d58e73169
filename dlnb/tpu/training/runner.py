"""Runs batches of any length through functions of static shapes, with the result of one device."""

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
from dlnb.tpu.keras_step.batches import Feed
from dlnb.tpu.keras_step.step import Step, leaves, length, mapped, padded
from dlnb.tpu.training.steps_per_call import Pace


class Job(NamedTuple):
    program: "Program"
    batch: Any
    real: Any
    rows: int


class Program:
    def __init__(self, compiled: Compiled, predicts: bool, on_tpu: bool) -> None:
        self.compiled, self.predicts, self.pace = compiled, predicts, Pace(on_tpu)
        self.loops: dict[int, Callable[[list[Any]], Any]] = {}
        self.tried = False  # Whether padding was shown to change nothing.


class Runner:
    def __init__(self, step: Step, devices: Devices, note: Callable[[str, bool], None]) -> None:
        self._step, self._devices, self._note = step, devices, note
        self._programs: dict[Any, Program] = {}

    def calls(
        self, kind: str, feed: Feed, singly: bool, left: int | None, before: Callable[[int], None]
    ) -> Iterator[tuple[int, int, Any]]:
        """Each call's steps, rows and outputs. `left` is about how many steps are to come, in later epochs too."""
        done, asked = 0, 1 if kind == "predict" else self._step.model.steps_per_execution
        for program, run in itertools.groupby(self._jobs(kind, feed), lambda job: job.program):
            pace, pending = program.pace, iter(run)
            while True:
                steps = asked if asked > 1 or singly else pace.steps(left and left - done, feed.count)
                jobs = list(itertools.islice(pending, steps))
                if not jobs:
                    break
                for group in [jobs] if len(jobs) == steps else [[job] for job in jobs]:
                    before(done)
                    yield len(group), sum(job.rows for job in group), self._call(program, group)
                    done += len(group)

    def _call(self, program: Program, jobs: list[Job]) -> Any:
        start, count = time.perf_counter(), len(jobs)
        if count == 1:
            outputs = program.compiled.run(jobs[0].batch, jobs[0].real)
            if program.predicts:
                rows, size = jobs[0].rows, len(jobs[0].real)
                return mapped(lambda each: ops.convert_to_numpy(each)[slice(rows) if rows < size else ...], outputs)
        else:
            if count not in program.loops:
                program.loops[count] = program.compiled.looped(count)
            outputs = program.loops[count]([(job.batch, job.real) for job in jobs])
        if program.pace.is_timing(count):
            self._devices.wait(outputs)
            size = sum(each.nbytes for each in leaves(jobs[0].batch))
            program.pace.add(count, time.perf_counter() - start, size)
        return outputs

    def _jobs(self, kind: str, feed: Feed) -> Iterator[Job]:
        count, earlier = self._devices.count, None
        for given in feed.epoch():
            batch = self._step.prepare(given[:1] if kind == "predict" else given)
            rows, size = length(batch), -(-feed.size // count) * count
            if self._step.is_stateful:
                self._explain("a stateful layer", rows, feed.size, always=True)
                yield Job(self._program(kind, batch, split=False), *padded(batch, rows), rows)
                continue
            full, real = padded(batch, size)
            program = self._program(kind, full, split=True)
            limits = program.compiled.limits
            in_doubt = self._devices.slices or (rows < size and not limits.no_padding)
            if in_doubt and not (limits.no_slices or program.tried):
                self._try(kind, program, batch, size, earlier)
            if limits.no_slices or (rows < size and limits.no_padding):
                self._explain(limits.no_slices or limits.no_padding, rows, feed.size, bool(limits.no_slices))
                full, real = padded(batch, rows)
                program = self._program(kind, full, split=False)
            earlier = batch
            yield Job(program, full, real, rows)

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
                self._note(
                    "Batches differ in shape, and each shape is compiled anew. Pad them to one length, as "
                    "TextVectorization's output_sequence_length does.",
                    True,
                )
        return self._programs[key]

    def _try(self, kind: str, program: Program, batch: Any, size: int, earlier: Any) -> None:
        """The user's code may mix rows. It does not, if two different paddings give one result."""
        limits, program.tried = program.compiled.limits, True
        if not self._step.has_own_code():
            return
        rows, paddings = _two_paddings(batch, size, earlier)
        results = []
        for full, real in paddings:
            outputs, changed = self._rehearse(program, full, real)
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
                self._note("Some code mixes a batch's rows. If that is a layer, it sees only its replica's.", True)

    def _rehearse(self, program: Program, batch: Any, real: Any) -> tuple[list[Any], bool]:
        """A step that is undone: its outputs, and whether it changed the state of a layer of the user's."""
        model = self._step.model
        variables = state_copy.parts(model, keras.Variable)
        theirs = [layer for layer in accept_model.layers(model) if not accept_model.is_keras(layer)]
        state = [each for layer in theirs for each in layer._non_trainable_variables]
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
    """How many rows are real, and those rows filled up to `size` in two ways. A full batch gives up its last."""
    if length(batch) == size:
        earlier, batch = batch, mapped(lambda each: each[:-1], batch)
    if earlier is None or [each.shape[1:] for each in leaves(earlier)] != [each.shape[1:] for each in leaves(batch)]:
        earlier = batch
    return length(batch), [padded(batch, size, source) for source in (batch, mapped(lambda each: each[-1:], earlier))]
