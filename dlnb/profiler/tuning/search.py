"""Tries each change alone, and then builds the best combination of them."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from dlnb.core.errors import one_line
from dlnb.core.units import format_duration
from dlnb.machine.memory import is_out_of_memory
from dlnb.profiler.tuning import contest
from dlnb.profiler.tuning.contest import Contender, Speedup
from dlnb.profiler.tuning.fresh_processes import FreshProcesses
from dlnb.profiler.tuning.loading import changes_loader
from dlnb.profiler.tuning.replay import Settings, difference
from dlnb.profiler.tuning.turns import Copies, Turn

_TURN, _LAST_TURN = 0.12, 0.4  # A turn has as many steps as fit in these seconds: in the search, and for the winner.
_ROUNDING = 1e-4  # Results that differ by less than this share are the same.
Change = dict[str, Any]  # With a `name`, a `group` of which one can be chosen, `settings`, and `is_lossy`.


class Search:
    def __init__(
        self, copies: Copies, fresh: FreshProcesses | None, step: dict[str, Any], until: float, say: Callable[..., None]
    ) -> None:
        """`step` has the loop's own times. `say` sends its keywords to the kernel."""
        self._copies, self._fresh, self._until, self._say = copies, fresh, until, say
        replay = self._replay = copies.replay
        self._waits = step["data"] > 0.03 * step["seconds"]
        self._has_epochs = step["epochs"] > 1
        self._results: dict[str, tuple[bool, str]] = {}  # For each change: whether the result is the same, and why.
        replay.warm_up(every_shape=step["seconds"] < 0.5)
        self._result, self._draws = replay.result()
        count = max(1, min(20, int(_TURN / step["seconds"])))
        self._compute = statistics.median(
            replay.seconds(n * count, count) for n in range(1 + 4 * (step["seconds"] < 0.3))
        )
        self._data: float = step["data"]
        in_loop = max(1e-9, step["seconds"] - self._data - step["rest"] - step["loss"])
        # The loss is taken to gain as the model does, as it would from the right number of threads.
        self._with_loss: float = 1 + step["loss"] / in_loop
        # What slowed the model in the loop, such as workers that took its core, also slowed the loop's other code.
        self._rest: float = step["rest"] * min(1, self._compute / in_loop)
        if replay.device.type != "cpu" or self._with_loss > 1.5:
            # The host's phases say little about a GPU, and a costly loss may have little in common with the model.
            self._with_loss, self._rest = 1, max(0, step["seconds"] - self._data - self._compute)
        self._alone: dict[str, Speedup] = {}

    def run(self, changes: list[Change]) -> None:
        slow = [each for each in changes if "compile" in each["settings"]]
        quick = [each for each in changes if each not in slow]
        for number, change in enumerate(quick):
            # Time is kept for the changes still to come, and for the combination.
            self._try_alone(change, 2 / (len(quick) - number + 3))
        exact = self._combine([], [each for each in quick if not each["is_lossy"]])
        self._confirm(exact)
        best = self._combine(exact, [each for each in quick if each["is_lossy"]])
        self._confirm(best if best != exact else [])
        for change in slow:
            self._try_alone(change, 0.5)
            for base in [exact, *[best] * (best != exact)]:
                if change in (more := self._combine(base, [change])):
                    self._confirm(more)

    def _try_alone(self, change: Change, share: float) -> None:
        name, settings = change["name"], change["settings"]
        self._say(trying=name)
        try:
            if not self._has_time():
                return
            self._results[name] = self._compare_results(change)
            compared = self._contest({}, settings, share)
        except Exception as error:
            why = "no room" if is_out_of_memory(error) else f"it fails with {one_line(error)[:200]}"
            self._say(skipped=name, why=why)
            del error
            gc.collect()
            return
        if compared:
            self._alone[name] = compared
            self._report([change], compared, False)

    def _combine(self, chosen: list[Change], offered: list[Change]) -> list[Change]:
        """A change that gains nothing alone may gain beside another, as fewer threads do beside loader workers."""
        timed = [each for each in offered if each["name"] in self._alone]
        for change in sorted(timed, key=lambda each: -self._alone[each["name"]].low):
            alone = self._alone[change["name"]]
            is_set = change["settings"].items() <= _settings(chosen).items()
            if is_set or any(each["group"] == change["group"] for each in chosen):
                continue
            if not chosen:
                chosen = [change] * alone.is_gain
            elif alone.is_gain or (chosen[0]["group"] == "workers" and alone.value > 0.85) or alone.value > 1.03:
                self._say(trying=f"{change['name']}, combined")
                found = self._quietly(_settings(chosen), _settings([*chosen, change]), 0.3)
                chosen = [*chosen, *[change] * bool(found and found.is_gain)]
        return chosen

    def _confirm(self, chosen: list[Change]) -> None:
        """New turns, since the ones that chose the winners favour them."""
        if chosen:
            self._say(trying="the best combination")
            found = self._in_fresh_processes(_settings(chosen)) or self._quietly({}, _settings(chosen), 0.5)
            if found := found or (self._alone[chosen[0]["name"]] if len(chosen) == 1 else None):
                self._report(chosen, found, True)

    def _report(self, chosen: list[Change], found: Speedup, is_best: bool) -> None:
        results = [self._results[each["name"]] for each in chosen]
        notes = list(dict.fromkeys(note for _, note in results if note))
        timed = {"speedup": list(found), "helps": found.is_gain, "same_result": all(same for same, _ in results)}
        self._say(changes=[each["name"] for each in chosen], is_best=is_best, note=" ".join(notes), **timed)

    def _has_time(self) -> bool:
        return time.monotonic() + (2 * contest.FEWEST + 1) * (self._compute + self._data) < self._until

    def _quietly(self, before: Settings, after: Settings, share: float) -> Speedup | None:
        try:
            return self._contest(before, after, share) if self._has_time() else None
        except Exception:  # Changes that work alone may not work together.
            return None

    def _contest(self, before: Settings, after: Settings, share: float) -> Speedup | None:
        """It takes `share` of the time that is left, or more if it needs that for the fewest turns."""
        with self._replay.changed(after):
            self._replay.warm_up(every_shape="compile" in after)
        turn = self._turn(after, _TURN)
        return self._compare(partial(self._here, turn, before), partial(self._here, turn, after), turn, share)

    def _here(self, turn: Turn, settings: Settings, number: int) -> float:
        with self._replay.changed(settings):
            return self._copies.seconds(turn, settings, number)

    def _in_fresh_processes(self, settings: Settings) -> Speedup | None:
        if not self._fresh or not self._has_time():
            return None
        turn = self._turn(settings, _LAST_TURN)
        try:
            with self._fresh.pair(settings, self._until) as pair:
                before, after = (partial(each.seconds, turn, self._until) for each in pair)
                return self._compare(before, after, turn, 0.5)
        except (OSError, EOFError):  # The time is over, or a process has ended.
            self._fresh = None
            return None

    def _turn(self, settings: Settings, seconds: float) -> Turn:
        loads = bool(self._copies.loading) and (self._waits or changes_loader(settings))
        steps = max(1, round(seconds / (self._compute + self._data * loads)))
        return Turn(steps, loads, self._data, self._rest, self._with_loss, self._compute < _TURN)

    def _compare(self, before: Contender, after: Contender, turn: Turn, share: float) -> Speedup | None:
        start = time.monotonic()
        after(0)
        now = time.monotonic()
        needed = (contest.FEWEST + 0.5) * (now - start + turn.steps * (self._compute + self._data))
        return contest.compare(before, after, min(self._until, now + max(needed, share * (self._until - now))))

    def _compare_results(self, change: Change) -> tuple[bool, str]:
        settings, (replay, loading) = change["settings"], self._copies
        if loading and changes_loader(settings):
            if difference(*(loading.first_batches(each) for each in (Settings(), settings))):
                return False, "The data set draws other random numbers."
            if settings.get("persistent_workers") and self._has_epochs:
                shuffles = difference(*(loading.first_batches({}, seed) for seed in (0, 1)))
                if shuffles or self._draws:
                    return False, "From the second epoch on, the random numbers are others."
            return True, ""
        expected, start = [replay.update_of_weights()] if "fused" in settings else self._result, time.monotonic()
        with replay.changed(settings):
            apart = difference(expected, [replay.update_of_weights()] if "fused" in settings else replay.result()[0])
        note = f"Compiling took {format_duration(time.monotonic() - start)}." if "compile" in settings else ""
        if apart < _ROUNDING:
            return True, note
        if self._draws and not change["is_lossy"] and "fused" not in settings:
            return False, f"Dropout draws other masks. {note}".strip()
        return False, f"Outputs or gradients differ by {100 * apart:.2g}%. {note}".strip()


def _settings(changes: list[Change]) -> Settings:
    return {name: value for each in changes for name, value in each["settings"].items()}
