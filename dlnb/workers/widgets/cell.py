"""Puts the form or a panel in a cell, with a line of static output that outlasts the widget."""

import weakref
from typing import TYPE_CHECKING, Any

from IPython.display import display

from dlnb.core.errors import BadValue
from dlnb.core.interrupts import deferred
from dlnb.ui import notebook
from dlnb.ui.drawing import markup
from dlnb.ui.live.slot import Slot
from dlnb.workers.cluster import Cluster

if TYPE_CHECKING:
    from dlnb.workers.widgets.form import Form

_forms: "weakref.WeakValueDictionary[str, Form]" = weakref.WeakValueDictionary()  # By the variable that each binds.


def form(given: dict[str, Any], out: str, names: dict[str, Any]) -> None:
    if not notebook.in_notebook():
        raise BadValue("The form needs a notebook. Here, write %ec2 launch TYPE.")
    from dlnb.workers.install.worker_setup import WorkerSetup
    from dlnb.workers.widgets.form import Form

    def bind(cluster: Cluster, code: str) -> None:
        names[out] = cluster
        html = markup.small(f"Bound to the variable {out}. The same in code:") + markup.code(code)
        slot.show({"text/plain": code, "text/html": markup.result(html)})

    WorkerSetup.of(given.get("requirements"), given.get("env"))  # Fail now: the form has no field for these.
    slot = Slot()
    with deferred():
        _withdraw(out)
        _forms[out] = Form(given, out, bind)
        slot.show({"text/plain": ""}, live=True)


def panel(cluster: Cluster, out: str) -> None:
    text = f"Bound to the variable {out}."
    if not notebook.in_notebook():
        print(text)
        return
    from dlnb.workers.widgets.panel import Panel

    with deferred():
        _withdraw(out)
        slot = Slot()
        shown = Panel(cluster.name, slot, slot.show, cluster)
        slot.show_widget(shown.widget, shown.copy)
        display({"text/plain": text, "text/html": markup.result(markup.small(text))}, raw=True)
        cluster._shown_in = notebook.cell_number()
        shown.watch()


def _withdraw(out: str) -> None:
    if earlier := _forms.pop(out, None):
        earlier.withdraw()
