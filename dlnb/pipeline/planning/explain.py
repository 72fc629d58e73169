"""Words the planner's refusals, and the notes and the table that come with a plan."""

import torch
from torch import nn

from dlnb.core.errors import BadValue
from dlnb.core.events import Noted, StageSummary, advice_on_waiting
from dlnb.core.units import format_size, plural
from dlnb.pipeline.common.torch_internals import SAVED_TENSORS
from dlnb.pipeline.memory.budget import Budget
from dlnb.pipeline.offload.tiers import Tiers
from dlnb.pipeline.planning import device_maps
from dlnb.pipeline.planning.layer_behaviour import LayerBehaviour
from dlnb.pipeline.planning.planning_cache import TrialResults
from dlnb.pipeline.planning.search import Candidate
from dlnb.pipeline.planning.trials import TooManyRows
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.split.blocks import Blocks


class TooLarge(BadValue):
    """No plan fits in memory."""


def refuse_options(fixed: PlanOptions, found: TrialResults) -> None:
    behaviour, chunked = found.behaviour, (fixed.chunks or 1) > 1
    if chunked and behaviour.unchunkable:
        raise BadValue(f"A batch can't be cut into chunks: {behaviour.unchunkable}. Use `chunks=1`.")
    if chunked and behaviour.uncountable:
        raise BadValue(behaviour.uncountable)
    twice = chunked and not found.objective.splits and fixed.schedule not in (None, "gpipe")
    if twice and (reason := behaviour.unrepeatable):
        raise BadValue(
            f'This loss needs two forward passes under {fixed.schedule}, but {reason}. Use `schedule="gpipe"`.'
        )


def kept(reason: str) -> str:
    return f"Some activations are kept and not recomputed, because {reason}."


def refuse_size(fixed: PlanOptions, best: Candidate, found: TrialResults) -> None:
    if not best.fits:
        need = best.need * (1.1 if best.plan.offload else 1)  # What libraries keep varies from call to call.
        reason, uncountable = found.behaviour.unchunkable, found.behaviour.uncountable
        raise TooLarge(
            f"No plan fits: {_room(fixed, best.room)}, and the smallest needs {format_size(need, up=True)} on a "
            f"device ({best.plan}). Use more `devices`, an optimizer with less state, or a larger `memory`."
            + (f" Chunks can't help, because {reason}." if reason else f" {uncountable}".rstrip())
            + " Stages in processes don't offload, as those in this kernel do." * bool(fixed.topology)
        )


def weights_too_large(fixed: PlanOptions, need: float, room: int) -> str:
    what = "the weights, their gradients and the optimizer's state"
    return f"No plan fits: {_room(fixed, fixed.memory or room)}, and {what} take {format_size(need, up=True)}."


def offloading(plan: Plan, tiers: Tiers) -> Noted:
    assert plan.offload and plan.forecast
    offload, seconds = plan.offload, plan.forecast.seconds
    places = [f"{format_size(offload.in_ram)} to RAM"] if offload.in_ram else []
    places += [f"{format_size(offload.on_disk)} to the disk, in {tiers.disk.folder}"] if offload.on_disk else []
    kept = format_size(max(plan.forecast.memory))
    text = f"The plan offloads {' and '.join(places) or 'nothing'}, and keeps up to {kept} on a device."
    text += f" It expects to wait for that {offload.waiting / seconds:.0%} of the time"
    text += f", and to write {format_size(3600 * offload.written / seconds)} an hour." if offload.written else "."
    return Noted(f"{text} {advice_on_waiting(offload.waiting / seconds)}".strip())


def too_large_to_be_exact(fixed: PlanOptions, exact: Candidate, best: Candidate, behaviour: LayerBehaviour) -> TooLarge:
    return TooLarge(
        f"No exact plan fits: {_room(fixed, exact.room)}, and the smallest needs {format_size(exact.need, up=True)} "
        f"on a device. Chunks would fit, but they change the result: {behaviour.inexact_in_chunks}. "
        f"To accept that, give `chunks={best.plan.chunks}`. Or use more `devices`, or smaller batches."
    )


def too_large_for_a_trial(fixed: PlanOptions, budget: Budget, error: TooManyRows) -> TooLarge:
    room = fixed.memory or budget.free(device_maps.given_devices(fixed)[0])
    needs = f"needs at least {format_size(int(error.needed), up=True)}" if error.needed else "runs out of memory"
    return TooLarge(
        f"No plan fits: {_room(fixed, room)}, and a pass on {plural(error.rows, 'row')} {needs}, with every layer "
        "recomputed. Use shorter or smaller inputs, more `devices`, or a larger `memory`."
    )


def _room(fixed: PlanOptions, room: int) -> str:
    return f"`memory` is {format_size(room)}" if fixed.memory else f"{format_size(room)} is free"


def layers(plan: Plan, blocks: Blocks, fixed: PlanOptions) -> tuple[StageSummary, ...]:
    found = []
    for stage, (items, device) in enumerate(zip(blocks.by_stage(plan.balance), plan.devices, strict=True)):
        size = sum(
            map(torch.numel, {each for block in items for each in block.tensors if isinstance(each, nn.Parameter)})
        )
        first = "" if blocks.are_children else items[0].name
        if fixed.topology:
            ranks = plan.ranks[stage % plan.lanes :: plan.lanes]
            names = dict.fromkeys(fixed.topology.ranks[rank].name for rank in ranks)
            device = ", ".join(names) if len(names) < 4 else f"{len(names)} devices"
        found.append(StageSummary(tuple(block.kind for block in items), device, size, stage % plan.lanes, first))
    return tuple(found)


def notes(plan: Plan, blocks: Blocks, fixed: PlanOptions, found: TrialResults) -> tuple[Noted, ...]:
    notes, behaviour = [], found.behaviour
    if plan.stages == 1 and not fixed.stages:
        if blocks.why_unsplit:
            notes.append(Noted(f"One stage, because {blocks.why_unsplit}."))
        elif fixed.topology:
            if len(fixed.topology.ranks) > 1 and plan.replicas == 1:
                notes.append(Noted("One process: more would not be quicker. `stages` asks for them anyway."))
        elif plan.devices == ("cpu",):
            notes.append(Noted("One stage: on a CPU, more stages would share the same cores and rarely gain."))
        elif len(device_maps.given_devices(fixed)) > 1:
            notes.append(Noted("One stage: the model fits on one device, and more would not be quicker."))
    reason = behaviour.unchunkable or behaviour.inexact_in_chunks
    if reason and plan.chunks > 1:
        text = f"With {plural(plan.chunks, 'chunk')} the result differs from the plain loop's: {reason}."
        notes.append(Noted(text, warning=True))
    elif behaviour.one_at_a_time and plan.stages > 1:
        notes.append(Noted(f"The stages take turns, because {behaviour.one_at_a_time}."))
    elif reason and plan.stages > 1 and not fixed.chunks:
        notes.append(Noted(f"One chunk, so the stages take turns. More would change the result: {reason}."))
    elif behaviour.uncountable and plan.stages > 1 and not fixed.chunks:
        notes.append(Noted(f"One chunk, so the stages take turns. {behaviour.uncountable}"))
    if plan.chunks > 1 and not found.objective.splits and plan.schedule != "gpipe":
        notes.append(Noted("The loss sees the whole batch, which costs this schedule an extra forward pass."))
    if found.needs.kept and plan.recompute != "never":
        notes.append(Noted(kept(next(iter(found.needs.kept.values())))))
    if SAVED_TENSORS.problem:
        notes.append(Noted(f"The predicted memory leaves out the activations: {SAVED_TENSORS.problem}."))
    return tuple(notes)
