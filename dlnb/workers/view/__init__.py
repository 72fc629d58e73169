"""Displays clusters and progress, in a notebook or a terminal."""

from dlnb.ui.notebook import is_this_cell
from dlnb.workers.view.pages import listing, page, summary
from dlnb.workers.view.progress import Showing as showing

__all__ = ["is_this_cell", "listing", "page", "showing", "summary"]
