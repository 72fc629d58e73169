"""Views beside clear_output. nbclient, which keeps a cell's outputs as any front end must, says what is left."""

import json
import random
from unittest import mock

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.output_widget import OutputWidget

from tests.support.kernel import WIDGET

pytestmark = pytest.mark.slow

TOOLS = """
import ipywidgets, threading
from IPython.display import clear_output, display
from dlnb.ui.live.slot import Footer, Slot

def page(text):
    return {"text/plain": text, "text/html": text}

def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()

box = ipywidgets.Output()
"""
USERS = [
    "clear_output()",
    "clear_output(wait=True)",
    "clear_output(wait=True)",
    "in_thread(lambda: clear_output(wait=True))",
    "print('mine {}', flush=True)",
    "display('mine {}')",
    "with box: clear_output(wait=True); print('boxed {}')",
    "box.clear_output()",
]


def executed(tmp_path, cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in [TOOLS, *cells]])
    client = NotebookClient(notebook, timeout=300, kernel_name="python3", resources={"metadata": {"path": tmp_path}})
    # nbclient echoes an Output widget's content on the socket where it awaits the cell's reply, and can then miss that.
    with mock.patch.object(OutputWidget, "send"):
        client.execute()
    return notebook


def texts(cell):
    found = [each.text if "text" in each else each.data["text/plain"] for each in cell.outputs]
    return "\n".join(found).replace("'", "").split()


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.mark.parametrize(
    "begin", ["slot.show(page('live'), True)", "slot.show_widget(ipywidgets.HTML(), page('live'))"]
)
def test_a_view_ends_once_in_its_cell_and_leaves_the_users_outputs_as_they_would_be(tmp_path, begin):
    chance, cells = random.Random(0), []
    for _ in range(40):
        lines = [line.format(number) for number, line in enumerate(chance.choices(USERS, k=chance.randint(1, 8)))]
        ending = chance.choice(["", "print('mine after')", "'mine result'"])
        ours = [f"{line}\nslot.show(page('moved'), True)" if chance.random() < 0.3 else line for line in lines]
        opening = f"footer, slot = Footer(), Slot()\n{begin}"
        cells.append("\n".join([*lines, ending]))
        cells.append(
            "\n".join(
                [opening, *ours, "slot.show(page('ENDED'))", "footer.show(page('FOOTER'))" * (not ending), ending]
            )
        )
    done = executed(tmp_path, cells).cells[1:]
    for plain, ours in zip(done[::2], done[1::2], strict=True):
        assert texts(ours) == ["ENDED", *texts(plain), *["FOOTER"] * ("footer.show" in ours.source)], ours.source
        assert WIDGET not in json.dumps(ours.outputs)


def test_a_view_that_has_ended_is_cleared_and_one_that_follows_it_is_shown(tmp_path):
    ended = "slot = Slot()\nslot.show(page('live'), True)\nslot.show(page('ended'))"
    ended += "\nclear_output()\nprint(slot.was_cleared)"
    again = "slot = Slot()\nslot.show(page('wait'), True)\nslot.clear()\nclear_output()\nslot.show(page('again'))"
    assert list(map(texts, executed(tmp_path, [ended, again]).cells[1:])) == [["True"], ["again"]]


def test_a_view_in_an_output_widget_stays_there_to_its_end(tmp_path):
    code = """
with box:
    slot = Slot()
    slot.show(page('live'), True)
    clear_output()
    clear_output(wait=True)
    print('mine')
    slot.show(page('ended'))
"""
    notebook = executed(tmp_path, [code])
    states = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"]
    ((ours, users),) = (each["state"]["outputs"] for each in states.values() if each["model_name"] == "OutputModel")
    (child,) = states[ours["data"][WIDGET]["model_id"]]["state"]["children"]
    assert states[child.removeprefix("IPY_MODEL_")]["state"]["value"] == "ended"
    assert users["text"] == "mine\n" and notebook.cells[1].outputs == []
