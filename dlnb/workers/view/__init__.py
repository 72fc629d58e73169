"""How workers look in a notebook and in a terminal."""

from dlnb.workers.view.pages import listing, page, summary
from dlnb.workers.view.progress import Showing as showing

__all__ = ["listing", "page", "showing", "summary"]
