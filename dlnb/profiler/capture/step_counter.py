"""Counts a loop's steps from the order in which its optimizers step.

An optimizer begins a new step if it has already stepped in the current one, or if it has trained on a new batch from
a loader. Otherwise it joins the current step. Below, a letter is one optimizer's step, and a bar ends a loop's step:

    D G | D G | D G            a GAN
    D | D | D G | D | D | D G  three steps of the critic for each of the generator
    G D | D | D G | D | D      the same, with the generator first
    A | A | B | B              one loop after another

In the last line B seems to join, as G does. Only its second step shows that it has a loop of its own.
"""

import weakref

_REMEMBERED = 10_000  # The most optimizers to remember.


class StepCounter:
    def __init__(self) -> None:
        self._first: weakref.ref[object] | None = None  # The optimizer that began the current step.
        self._members: set[int] = set()  # The ids of the optimizers that have stepped in it.
        self._newcomers: set[int] = set()  # The members that took part in no earlier step.
        self._known: set[int] = set()
        self._steps = 0
        # The last optimizer's id, how often in a row it has stepped, and the same for the optimizer before it.
        self._latest = self._streak = self._earlier_streak = 0

    def count(self, optimizer: object, on_new_batch: bool) -> int:
        """How many steps end with this optimizer's step."""
        key = id(optimizer)
        if key == self._latest:
            self._streak += 1
        else:
            self._latest, self._streak, self._earlier_streak = key, 1, self._streak
        first = self._first and self._first()  # If that optimizer has been deleted, its loop is over.
        if first is not None and not on_new_batch and key not in self._members:
            self._members.add(key)
            if key not in self._known and self._steps > 1:
                self._newcomers.add(key)
            return 0
        has_own_loop = key in self._newcomers or (self._streak == 2 and self._earlier_streak > 1)
        count = 2 if has_own_loop and first is not None and first is not optimizer and not on_new_batch else 1
        if len(self._known) < _REMEMBERED:
            self._known |= self._members
        self._first, self._members, self._newcomers = weakref.ref(optimizer), {key}, set()
        self._steps += count
        return count
