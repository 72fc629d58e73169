"""Reads a process's output as text, with secrets hidden and the rank's number before each line."""

import codecs
import os
import re
import time
from typing import IO

from dlnb.workers.protocol.hide_secrets import SecretMask

_PATIENCE = 2.0  # Seconds that an unfinished line waits for its end.
_LINES = re.compile(r"([^\r\n]*)(\r\n|\r|\n)")


class Output:
    def __init__(self, pipe: IO[bytes], name: str, mask: SecretMask) -> None:
        self.pipe, self.name, self.open = pipe, name, True
        self.prefix = ""
        os.set_blocking(pipe.fileno(), False)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.mask, self._undecided = mask, ""
        self._line, self._since, self._ending = "", 0.0, "\n"

    def read(self, last: bool = False) -> str:
        """Returns the new text. A partial line or a possible secret is held back, unless this read is `last`."""
        text = self.mask(self._undecided + self._decode(self._take()))
        clear = len(text) - (0 if last else self.mask.undecided(text))
        text, self._undecided = text[:clear], text[clear:]
        return self._by_line(text, last) if self.prefix else text

    def _take(self) -> bytes:
        try:
            content = os.read(self.pipe.fileno(), 1 << 20)  # More than a pipe holds.
        except BlockingIOError:
            return b""
        self.open = bool(content)
        return content

    def _by_line(self, text: str, last: bool) -> str:
        """Returns only complete lines, so that the ranks' lines don't interleave."""
        if not self._line:
            self._since = time.monotonic()
        text = self._line + text
        whole = max(text.rfind("\n"), text.rfind("\r")) + 1
        lines, self._line = _LINES.findall(text[:whole]), text[whole:]
        if lines:
            self._since, self._ending = time.monotonic(), lines[-1][1]
        if self._line and (last or time.monotonic() - self._since > _PATIENCE):
            lines.append((self._line, "\n" if last else self._ending))  # A progress bar keeps its \r.
            self._line = ""
        return "".join((self.prefix + line if line else "") + ending for line, ending in lines)
