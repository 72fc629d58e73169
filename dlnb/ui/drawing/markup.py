"""Pieces of HTML that the widget and the saved output share. Every text is escaped here.

Styles are inline and colours inherited, since notebook viewers drop style sheets and have dark themes.
"""

import re
import textwrap
import time
from collections.abc import Iterable, Sequence
from html import escape

from dlnb.ui.drawing.board import BLUE, GREEN, GREY, ORANGE, RED

_STATUS = {"running": BLUE, "finished": GREEN, "failed": RED, "interrupted": ORANGE, "stopped": GREY, "planned": GREY}
_STATUS |= {"killed": RED, "cut off": ORANGE, "tuning": BLUE}
_STATUS |= {"compiles and fits": GREEN, "doesn't fit": RED, "doesn't compile": RED, "not checked": ORANGE}
_STATUS |= {"up": GREEN, "launching": BLUE, "half launched": ORANGE, "degraded": ORANGE, "lost": RED, "unknown": ORANGE}
_FAINT = "rgba(128,128,128,0.25)"
_MUTED = "opacity:0.72"
_NO_MATH = "mathjax_ignore tex2jax_ignore"  # Otherwise MathJax sets text between dollar signs as a formula.

# Ways to continue from a view whose kernel is gone: each is a sentence and a line of code.
NextSteps = Sequence[tuple[str, str]]


def result(inside: str) -> str:
    return f'<div class="dlnb-result {_NO_MATH}" style="max-width:780px;font-size:13px;line-height:1.4">{inside}</div>'


def heading(title: str, status: str, detail: str) -> str:
    badge = f"border:1.5px solid {_STATUS.get(status, GREY)};border-radius:10px;padding:0 8px;margin:0 8px"
    return (
        f'<div style="line-height:1.8"><b>{escape(title)}</b> '
        f'<span class="dlnb-status" data-status="{escape(status)}" style="{badge}">{escape(status)}</span> '
        f'<span style="{_MUTED}">{escape(detail)}</span></div>'
    )


def stop(run: str, hint: str) -> str:
    """A hint on how to stop, and a hidden Stop button. The Lab extension shows the button instead, and handles it."""
    button = f'data-run="{escape(run)}" data-lm-suppress-shortcuts="true" style="display:none"'
    button = f'<button type="button" class="dlnb-stop" {button}>Stop</button>' if run else ""
    words = f'<span class="dlnb-hint" style="{_MUTED};font-size:11px">{escape(hint)}</span>'
    # The z-index keeps the muted text beside the button, which is painted later, from taking the click.
    return f'<div style="float:right;margin-left:8px;position:relative;z-index:1">{button}{words}</div>'


def next_steps(ways: NextSteps) -> str:
    """The time and the ways to continue, for a live view. A notebook that is saved now will reopen with them."""
    first = small(f"As of {time.strftime('%H:%M:%S %Z on %d %b %Y')}. If this view no longer moves:")
    rest = "".join(small(words) + (code(line) if line else "") for words, line in ways)
    return f'<div style="border-left:3px solid {_FAINT};padding-left:8px;margin:8px 0 4px">{first}{rest}</div>'


def dated(html: str) -> str:
    """Adds the time to the status in `html`, for output that may be seen long after."""
    return re.sub(r'(class="dlnb-status"[^>]*>[^<]*)', rf"\1 at {time.strftime('%H:%M:%S')}", html)


def copy(name: str, html: str) -> str:
    """`html` as the static copy of the widget in the next output."""
    # Its parts get other classes than the widget's, so that a selector finds each part once.
    html = re.sub(r'class="dlnb-(?!stop|hint)', 'class="dlnb-copy-', dated(html))
    # Where the widget can't be drawn, JupyterLab puts the bare words "model not found" in its place.
    after = f".jp-OutputArea-child:has(> * > .dlnb-copy-{name}) + .jp-OutputArea-child"
    failed = f"{after}:has(> .jp-OutputArea-output.lm-Panel):not(:has(> .jp-OutputArea-output > *))"
    return f'<div class="dlnb-copy dlnb-copy-{name}"><style>{failed}{{display:none}}</style>{html}</div>'


def cover(name: str) -> str:
    """A style that hides the static copy `name`, and the JupyterLab row that holds it."""
    selectors = (f".dlnb-copy-{name}", f".jp-OutputArea-child:has(> * > .dlnb-copy-{name})")
    return f"<style>{''.join(each + '{display:none}' for each in selectors)}</style>"


def badge(facts: Sequence[str], kind: str, explanation: str, is_open: bool = False) -> str:
    """A cell's badge. If it has the `kind` of a finding, it opens to show the `explanation`."""
    pill = f"border:1px solid {ORANGE if kind else _FAINT};border-radius:10px;padding:0 8px;display:inline-block"
    inside = f'<span style="{_MUTED}">{escape(" · ".join(facts))}</span>' + (f" <b>{escape(kind)}</b>" if kind else "")
    outer = f'class="dlnb-badge {_NO_MATH}" style="font-size:11px"'
    if not kind:
        return f'<div {outer}><span style="{pill}">{inside}</span></div>'
    summary = f'<summary data-lm-suppress-shortcuts="true" style="{pill};cursor:pointer">{inside}</summary>'
    inside = f'<div style="border-left:3px solid {ORANGE};padding:1px 8px;margin:4px 0">{advice(explanation)}</div>'
    return f"<details {outer}{' open' * is_open}>{summary}{inside}</details>"


def progress(fraction: float, status: str) -> str:
    percent = min(100.0, 100 * fraction)
    return (
        f'<div role="progressbar" aria-valuenow="{percent:.0f}" style="height:4px;margin:6px 0;'
        f'background-color:{_FAINT}"><div style="height:4px;width:{percent:.1f}%;'
        f'background-color:{_STATUS[status]}"></div></div>'
    )


def figures(items: Iterable[tuple[str, str]]) -> str:
    cells = (
        f'<span style="display:inline-block;margin:2px 20px 2px 0;white-space:nowrap">'
        f'<span style="{_MUTED}">{escape(name)}</span> <b>{escape(value)}</b></span> '
        for name, value in items
    )
    return f'<div style="font-variant-numeric:tabular-nums">{"".join(cells)}</div>'


def shares(parts: Sequence[tuple[str, float, str, str]]) -> str:
    """A bar and its legend, from each part's colour, share, name and value."""
    pieces = "".join(
        f'<div style="width:{100 * share:.2f}%;background-color:{colour}"></div>' for colour, share, *_ in parts
    )
    keys = "".join(
        f'<span style="display:inline-block;margin-right:14px;white-space:nowrap">'
        f'<span style="color:{colour}">■</span> {escape(name)} <span style="{_MUTED}">{escape(value)}</span></span> '
        for colour, _, name, value in parts
    )
    bar = f'<div class="dlnb-shares" style="display:flex;height:12px;margin:6px 0 2px">{pieces}</div>'
    return f'{bar}<div style="margin-bottom:6px;font-variant-numeric:tabular-nums">{keys}</div>' if parts else ""


def meters(title: str, levels: Sequence[float]) -> str:
    """A small upright bar for each level from 0 to 1."""
    box = f"display:inline-block;vertical-align:middle;width:{8 if len(levels) > 32 else 14}px;height:16px;margin:1px"
    bars = "".join(
        f'<span title="{level:.0%}" style="{box};background-color:{BLUE}"><span style="display:block;'
        f'height:{100 - 100 * level:.0f}%;background-color:#c8c8c8"></span></span>'
        for level in levels
    )
    return f'<div class="dlnb-meters"><span style="{_MUTED};margin-right:8px">{escape(title)}</span>{bars}</div>'


def finding(kind: str, evidence: str, what_to_do: str) -> str:
    edge = f"border-left:3px solid {ORANGE};padding:2px 8px;margin:6px 0;overflow-wrap:anywhere"
    inside = f"<b>{escape(kind)}</b> {_with_names(evidence)}{advice(what_to_do)}"
    return f'<div class="dlnb-finding" style="{edge}">{inside}</div>'


def advice(text: str) -> str:
    """Lines that begin with four spaces are code to paste."""
    parts = re.split(r"(?m)((?:^ {4}.*\n?)+)", text)
    return "".join(
        code(textwrap.dedent(part).rstrip()) if number % 2 else f"<div>{_with_names(' '.join(part.splitlines()))}</div>"
        for number, part in enumerate(parts)
        if part
    )


def _with_names(text: str) -> str:
    """Sets what stands between backticks as code."""
    return re.sub(r"`([^`]+)`", r'<span style="font:12px monospace">\1</span>', escape(text))


def check(passed: bool | None, name: str, text: str) -> str:
    """A line of a checklist. `passed` is None if the check could not be made."""
    sign, colour = {True: ("✓", GREEN), False: ("✗", RED), None: ("?", ORANGE)}[passed]
    mark = f'<b style="color:{colour};flex:0 0 16px">{sign}</b>'
    words = f'<b style="flex:0 0 12.5em">{escape(name)}</b> <span>{escape(text)}</span>'
    return f'<div class="dlnb-check" style="display:flex;overflow-wrap:anywhere">{mark}{words}</div>'


def note(text: str, warning: bool) -> str:
    return _aside(text, ORANGE if warning else _FAINT, "" if warning else _MUTED)


def failure(text: str) -> str:
    return _aside(text, RED, "white-space:pre-wrap;font-family:monospace")


def code(text: str, height: int = 0) -> str:
    """With a `height` in pixels it scrolls, and starts at its end, as a log should."""
    box = "background-color:rgba(128,128,128,0.12);padding:4px 8px;margin:4px 0;border-radius:3px"
    box += f";display:flex;flex-direction:column-reverse;overflow:auto;max-height:{height}px" if height else ""
    style = "white-space:pre-wrap;overflow-wrap:anywhere;font:12px/1.4 monospace"
    return f'<div class="dlnb-code" style="{box}"><div style="{style}">{escape(text)}</div></div>'


def small(text: str) -> str:
    return f'<div style="{_MUTED};margin-top:4px;overflow-wrap:anywhere">{escape(text)}</div>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str, style: str) -> str:
        style += f";text-align:left;vertical-align:top;padding:3px 12px 3px 0;border-bottom:1px solid {_FAINT}"
        inside = "".join(f'<{tag} style="{style};{_wrapping(cell)}">{escape(cell)}</{tag}>' for cell in cells)
        return f'<tr style="background-color:transparent">{inside}</tr>'

    body = row(header, "th", f"{_MUTED};font-weight:normal")
    body += "".join(row(cells, "td", "opacity:1") for cells in rows)
    style = "border-collapse:collapse;table-layout:auto;margin:6px 0 0;width:100%;font-size:inherit;color:inherit"
    return f'<div style="overflow-x:auto"><table style="{style}">{body}</table></div>'


def _wrapping(cell: str) -> str:
    return "overflow-wrap:anywhere" if len(cell) > 16 else "white-space:nowrap"


def _aside(text: str, colour: str, style: str) -> str:
    edge = f"border-left:3px solid {colour};padding:1px 8px;margin:4px 0;overflow-wrap:anywhere"
    return f'<div style="{edge};{style}">{escape(text)}</div>'
