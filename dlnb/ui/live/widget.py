"""The widget that draws frames in the browser."""

from pathlib import Path

import anywidget
import traitlets

_STATIC = Path(__file__).parents[1] / "static"


class LiveWidget(anywidget.AnyWidget):
    # These are strings. Given paths, anywidget would watch the files from a thread.
    _esm = (_STATIC / "widget.js").read_text("utf-8")
    _css = (_STATIC / "widget.css").read_text("utf-8")
    cover = traitlets.Unicode().tag(sync=True)

    def discard(self) -> None:
        # nbconvert and papermill save even a closed widget's script. This message clears it, and browsers ignore it.
        if self.comm:
            self.comm.send({"method": "forget", "state": {"_esm": "", "_css": ""}})
        self.layout.close()
        self.close()
