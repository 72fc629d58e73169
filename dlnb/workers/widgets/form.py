"""The EC2 launch form. It asks AWS in the background, so the notebook stays responsive."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from dlnb.core.errors import Error
from dlnb.ui import notebook
from dlnb.ui.drawing import markup
from dlnb.ui.live.slot import Slot
from dlnb.workers.aws import account, request
from dlnb.workers.cluster import Cluster
from dlnb.workers.install.worker_setup import WorkerSetup
from dlnb.workers.launch import any_cluster, ec2_launch, ec2_review, undo_launch
from dlnb.workers.launch.ec2_review import Catalog, Review
from dlnb.workers.protocol.events import Emit
from dlnb.workers.widgets import form_text, interruption
from dlnb.workers.widgets.controls import close, error_text, hide, plain, row
from dlnb.workers.widgets.panel import Panel

_STYLE = """<style>
.dlnb-types select, .dlnb-columns { font: 11px monospace !important; white-space: pre; }
.dlnb-types select { overflow-x: auto !important; }
.dlnb-types { contain: inline-size; } /* Or the longest row would make the form wider than the cell. */
.dlnb-form .widget-html-content, .dlnb-panel .widget-html-content { line-height: 1.4; min-width: 0; }
</style>"""
# What a saved notebook shows in the form's place.
_COPY = plain("The form that launches EC2 workers needs its kernel. Run the cell again to open it.")


def _field(kind: Any, label: str, width: int, **more: Any) -> Any:
    layout = {"width": f"{width}px", "max_width": "100%", "margin": "2px 14px 2px 0"}
    return kind(description=label, layout=layout, style={"description_width": "initial"}, **more)


def _profiles(chosen: str | None) -> tuple[tuple[str, str], ...]:
    named = [each for each in account.profiles() if each != "default" or each == chosen]
    return (("(default)", ""), *((each, each) for each in named))


class Form:
    def __init__(self, given: dict[str, Any], out: str, bind: Callable[[Cluster, str], None]) -> None:
        """`given` holds initial arguments for `ec2`. `bind` is called with the cluster and the equivalent code."""
        self._given, self._out, self._bind = given, out, bind
        self._catalog: Catalog | None = None
        self._revision, self._lock = 0, threading.RLock()
        self._chosen, self._listing = given.get("type"), False
        profile, region, regions = ec2_review.initial_choices(given.get("profile"), given.get("region"))
        self._profile = _field(w.Dropdown, "Profile", 190, options=_profiles(profile), value=profile or "")
        self._region = _field(w.Dropdown, "Region", 190, options=regions, value=region)
        self._search = _field(w.Text, "Search", 200, placeholder="g5, A100, gpu…")
        self._types = w.Select(rows=8, layout={"width": "auto", "margin": "0"}).add_class("dlnb-types")
        self._count = _field(w.BoundedIntText, "Count", 110, value=given.get("count", 1), min=1, max=1000)
        self._spot = _field(w.Checkbox, "Spot", 70, value=given.get("spot", False), indent=False)
        self._disk = _field(w.Text, "Disk, GB", 130, value=str(given.get("disk") or ""), placeholder="auto")
        self._idle = _field(w.Text, "End if idle for", 165, value=str(given.get("idle", "30m")))
        self._max_time = _field(w.Text, "End after at most", 190, value=str(given.get("max_time", "8h")))
        self._review, self._trouble = w.HTML(), w.HTML()
        self._launch = w.Button(description="Launch", button_style="primary", disabled=True)
        self._again = w.Button(description="Check again")
        self._local = w.Button(description="Use 2 local workers", layout={"width": "170px"})
        limits = (self._count, self._spot, self._disk, self._idle, self._max_time)
        header = w.HTML(form_text.HEADER, layout={"margin": "4px 0 0"})
        choices = [header, self._types, row(*limits[:3]), row(*limits[3:])]
        self._choices = w.VBox(choices, layout={"overflow": "visible"})
        top = [w.HTML(markup.result("<b>Launch EC2 workers</b>")), row(self._profile, self._region, self._search)]
        buttons = row(self._launch, self._local, self._again)
        self._form = w.VBox([*top, self._choices, self._review, self._trouble, buttons])
        self._slot, self._is_open = Slot(), True
        self._style = w.HTML(_STYLE + self._slot.cover, layout={"display": "none"})
        self._widget = w.VBox([self._style, self._form], layout={"max_width": "780px"}).add_class("dlnb-form")
        self._profile.observe(lambda _: self._follow_profile(), "value")
        self._region.observe(lambda _: None if self._listing else self._load(), "value")
        for field in limits:
            field.observe(lambda _: self._check(), "value")
        self._search.observe(lambda _: self._list(), "value")
        self._types.observe(lambda _: self._choose(), "value")
        self._again.on_click(lambda _: self._look_again())
        self._launch.on_click(lambda _: self._start_ec2())
        self._local.on_click(lambda _: self._start_local())
        interruption.listen()
        self._slot.show_widget(self._widget, _COPY)
        self._load()

    def withdraw(self) -> None:
        """Closes the form, unless it has launched a cluster."""
        with self._lock:
            if self._is_open:
                self._end(plain(f"This form is closed. A later %ec2 sets the variable {self._out}."))

    def _end(self, last: dict[str, str]) -> None:
        with self._lock:
            self._revision, self._is_open = self._revision + 1, False
            self._slot.show(last)
            close(self._widget, self._form)

    def _later(self, work: Callable[[], Any], show: Callable[[Any], None], delay: float = 0) -> None:
        """Runs `work` in a thread, and passes its result or error to `show`, unless the form has changed since.

        Where the page would miss a thread's changes, it runs at once.
        """
        with self._lock:
            self._revision += 1
            revision, self._launch.disabled = self._revision, True

        def run() -> None:
            try:
                result = work() if revision == self._revision else None
            except Exception as error:
                result = error
            with self._lock:
                if revision == self._revision:
                    show(result)

        if notebook.drops_late_updates():
            return run()
        timer = threading.Timer(delay, run)
        timer.name, timer.daemon = "dlnb-form", True
        return timer.start()

    def _look_again(self) -> None:
        """The user may have made a profile in a terminal meanwhile."""
        with self._lock:
            chosen, self._listing = self._profile.value, True
            self._profile.options = options = _profiles(chosen)
            self._profile.value = chosen if (chosen, chosen) in options else ""
            self._listing = False
        self._load()

    def _follow_profile(self) -> None:
        if self._listing:
            return
        with self._lock, contextlib.suppress(Error):  # `_load` shows what is wrong with the profile.
            region, self._listing = account.Account(self._profile.value or None, None).own_region(), True
            if region:
                self._region.options = sorted({*self._region.options, region})
                self._region.value = region
            self._listing = False
        self._load()

    def _load(self) -> None:
        with self._lock:
            self._catalog, self._trouble.value = None, ""
            self._review.value = markup.result(markup.small(f"Asking AWS what {self._region.value} offers…"))
            self._arrange(False, False)
            where = self._profile.value or None, self._region.value
            self._later(lambda: ec2_review.catalog_of(*where), self._loaded)

    def _loaded(self, found: Catalog | Exception) -> None:
        self._arrange(not isinstance(found, Exception), True)
        if isinstance(found, Exception):
            self._review.value = markup.result(markup.note(error_text(found), True))
            return
        self._catalog = found
        self._list()
        self._check()

    def _arrange(self, offering: bool, answered: bool) -> None:
        for widget in (self._choices, self._search, self._launch):
            hide(widget, not offering)
        hide(self._local, offering or not answered)
        hide(self._again, not answered)

    def _list(self) -> None:
        with self._lock:
            if self._catalog is None:
                return
            options, before = form_text.options(self._catalog, self._search.value), self._chosen
            names = [name for _, name in options]
            self._listing = True
            self._types.options = options
            self._chosen = self._types.value = before if before in names else names[0] if names else None
            self._listing = False
            if self._chosen != before:
                self._check()

    def _choose(self) -> None:
        if not self._listing:
            self._chosen = self._types.value
            self._check()

    def _arguments(self) -> dict[str, Any]:
        disk = self._disk.value.strip()
        where = {"profile": self._profile.value or None, "region": self._region.value}
        limits = {"idle": self._idle.value.strip(), "max_time": self._max_time.value.strip()}
        what = {"type": self._chosen, "count": self._count.value, "spot": self._spot.value}
        return self._given | where | limits | what | {"disk": int(disk) if disk.isdecimal() else disk or None}

    def _check(self) -> None:
        with self._lock:
            arguments = self._arguments()
            if self._catalog is None:
                return
            text = "Checking…" if self._chosen else "No type matches the search."
            self._review.value = markup.result(markup.small(text))
            self._later(lambda: self._chosen and ec2_review.review(request.of(arguments)), self._checked, 0.3)

    def _checked(self, review: Review | Exception | None) -> None:
        if isinstance(review, Exception):
            self._review.value = markup.result(markup.note(error_text(review), True))
        elif review:
            self._review.value = form_text.review(review, form_text.line_of_code(self._out, self._arguments()))
            self._launch.disabled = not review.passed

    def _start_ec2(self) -> None:
        with self._lock:
            if not self._launch.disabled:  # A second click may be on its way.
                self._launch.disabled, arguments = True, self._arguments()
                asked, code = request.of(arguments), form_text.line_of_code(self._out, arguments)
                self._start(asked.name, lambda emit: ec2_launch.launch(asked, self._setup(), emit), code)

    def _start_local(self) -> None:
        name, code = "local-2", f"{self._out} = dlnb.workers.local(2)"
        self._start(name, lambda emit: any_cluster.on_hosts(name, "local", ["", ""], self._setup(), emit), code)

    def _setup(self) -> WorkerSetup:
        return WorkerSetup.of(self._given.get("requirements"), self._given.get("env"))

    def _start(self, name: str, start: Callable[[Emit], Cluster], code: str) -> None:
        def guarded(emit: Emit) -> Cluster:
            with interruption.interruptible(emit) as checked, undo_launch.if_this_process_ends(name):
                return start(checked)

        def done(cluster: Cluster | None, why: str) -> None:
            if cluster is not None:
                self._bind(cluster, code)
                return
            self._widget.children, self._trouble.value = [self._style, self._form], markup.result(markup.failure(why))
            self._is_open = True
            self._slot.refresh(_COPY)
            self._check()

        if self._is_open:
            self._is_open, self._trouble.value, panel = False, "", Panel(name, self._slot, self._end)
            self._widget.children = [self._style, panel.widget]
            panel.launch(guarded, done)
