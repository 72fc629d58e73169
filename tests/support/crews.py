"""Real rank processes that serve one run after another, since each takes seconds to start."""

from dlnb.core.errors import Lost
from dlnb.workers.crew import Crew, Line


class _Kept(Crew):
    def start(self, module, posts):
        if len(posts) > len(self.posts) or self._lost:
            super().start(module, [posts[0]] * max(3, len(posts)))
        while not self._inbox.empty():
            self._inbox.get()

    def close(self):
        self.emit, self.on_beat = lambda event: None, lambda: None


class WarmCrew:
    def __init__(self):
        self._crew = None

    def lend(self, emit):
        try:
            self._crew and self._crew.check()
        except Lost:
            self.end()
        if self._crew is None:
            self._crew = _Kept([Line.here()], emit)
            for thread in self._crew._threads:
                thread.name = "kept"  # They outlive a test on purpose.
        self._crew.emit = emit
        return self._crew

    def end(self):
        if self._crew:
            Crew.close(self._crew)
        self._crew = None
