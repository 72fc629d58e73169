"""Turns the events of a %gpipe run into step records, and into the working time of each stage."""

from collections.abc import Callable

from dlnb.core.broadcast import StepTimes
from dlnb.core.events import Started, Timed
from dlnb.core.interrupts import in_main_thread
from dlnb.profiler.store.records import ReportFacts, Steps


class PipelineSteps:
    def __init__(self, started: Started, emit: Callable[[Steps], None], report_facts: ReportFacts) -> None:
        self._stages, self._emit, self._report_facts = started.stages, emit, report_facts
        self._busy: dict[int, float] = {}
        self._timings = 0
        self._forward_share = 1 / 3  # Forward and backward passes overlap, so the latest timeline gives their shares.

    def on_event(self, event: object) -> None:
        if isinstance(event, Timed) and event.spans:
            self._time(event)
        elif isinstance(event, StepTimes):
            forward, seconds = self._forward_share * event.passes, event.end - event.start
            other = max(0.0, seconds - event.data - event.passes - event.update)
            phases = event.data, forward, event.passes - forward, event.update, other
            self._emit(Steps(event.start, event.end, 1, phases, event.rows, event.aside, seconds - event.aside))

    def _time(self, timed: Timed) -> None:
        lengths = [(span, span.end - span.start) for span in timed.spans]
        forward = sum(length for span, length in lengths if span.action == "forward")
        self._forward_share = forward / (sum(length for _, length in lengths) or 1)
        self._timings += 1
        if self._timings <= 2:  # The first step pays for warming up.
            self._busy = {}
        for span, length in lengths:
            self._busy[span.stage] = self._busy.get(span.stage, 0) + length
        known = self._stages
        stages = [
            {
                "seconds": busy / max(1, self._timings - 1),
                "lane": known[stage].lane if stage < len(known) else stage,
                "device": known[stage].device if stage < len(known) else "",
                "layers": len(known[stage].layers) if stage < len(known) else 0,
            }
            for stage, busy in sorted(self._busy.items())
        ]
        self._report_facts({"stages": stages, "background": not in_main_thread()})
