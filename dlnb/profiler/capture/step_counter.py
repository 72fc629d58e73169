"""Counts a loop's steps from the order in which its optimizers step.

An optimizer begins a step if it has stepped in the current one already, or if it has trained on a new batch from a
loader. Otherwise it joins the current step. Here a bar is the end of a step:

    D G | D G | D G            a GAN
    D | D | D G | D | D | D G  three steps of the critic for each of the generator
    G D | D | D G | D | D      the same, with the generator first
    A | A | B | B              one loop after another

In the last line B seems to join, as G does. Only its second step shows that it has a loop of its own.
"""

import weakref

_REMEMBERED = 10_000  # Optimizers.


class Turns:
    def __init__(self) -> None:
        self._first: weakref.ref[object] | None = None  # The optimizer that began the current step.
        self._members: set[int] = set()  # All that have stepped in it.
        self._newcomers: set[int] = set()  # Those among them that no earlier step had.
        self._known: set[int] = set()
        self._steps = 0
        self._latest = self._streak = self._earlier_streak = 0  # An optimizer, and how often it has stepped in a row.

    def count(self, optimizer: object, on_new_batch: bool) -> int:
        """How many steps end with this optimizer's step."""
        key = id(optimizer)
        if key == self._latest:
            self._streak += 1
        else:
            self._latest, self._streak, self._earlier_streak = key, 1, self._streak
        first = self._first and self._first()  # If it has been deleted, its loop is over.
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
