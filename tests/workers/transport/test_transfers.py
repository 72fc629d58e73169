import os
import signal
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlnb
from dlnb.workers.protocol import events, file_stream
from dlnb.workers.transport import transfers
from tests.support.waiting import until

NAMES = st.text("aB -'\"$*é\n\\", min_size=1, max_size=4)
TREES = st.recursive(st.binary(max_size=9), lambda inner: st.dictionaries(NAMES, inner, max_size=3), max_leaves=8)


def plant(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
    else:
        path.mkdir()
        for name, inner in tree.items():
            plant(path / name, inner)


def read(path):
    return {each.name: read(each) for each in path.iterdir()} if path.is_dir() else path.read_bytes()


@settings(max_examples=25)
@given(TREES)
def test_any_tree_comes_back_as_it_went(pair, tree):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plant(folder / "sent", tree)
        pair.put(folder / "sent", f"{folder.name}/there")
        assert pair.get(f"{folder.name}/there", folder / "back") == [folder / "back", folder / "back.worker1"]
        assert read(folder) == dict.fromkeys(["sent", "back", "back.worker1"], tree)


def test_folders_join_links_are_followed_and_a_clash_changes_nothing(pair, here):
    plant(here / "one", {"a": b"1", "b": b"1"})
    plant(here / "two", {"b": b"2", "c": {}})
    (here / "two/link").symlink_to(here / "one/a")
    (here / "two/circle").symlink_to(here / "two")
    (here / "one/a").chmod(0o755)
    pair.put("one", "joined")
    pair.put("two", "joined")
    pair.put("one/a", "joined/c")
    plant(here / "clash", {"a": b"3", "c": b"3"})
    with pytest.raises(ValueError, match="is a folder, so a file can't replace it"):
        pair.put("clash", "joined")
    pair.get("joined")
    assert read(here / "joined") == {"a": b"1", "b": b"2", "c": {"a": b"1"}, "link": b"1"}
    assert os.access(here / "joined/a", os.X_OK)
    with pytest.raises(FileNotFoundError, match="No worker has absent"):
        pair.get("absent")


@pytest.mark.parametrize("move", [transfers.put, transfers.get])
def test_a_large_file_is_not_held_in_memory_and_an_interrupt_leaves_the_old_one(pair, here, move):
    there = Path(pair._record.places[0].folder, "files", move.__name__)
    there.mkdir()
    source, target = (here / "big", there / "big")[:: 1 if move is transfers.put else -1]
    with source.open("wb") as file:
        file.truncate(200 << 20)
    target.write_text("old")
    moved = []

    def interrupt(event):
        moved.extend([event.size] if isinstance(event, events.Moved) and event.size else [])
        if len(moved) == 200:
            moved.append(0)
            os.kill(os.getpid(), signal.SIGINT)

    tracemalloc.start()
    with pytest.raises(KeyboardInterrupt):
        move(pair._workers[:1], str(source), str(target), interrupt)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(moved) > 50e6 > 10 * peak
    until(lambda: os.listdir(target.parent) == ["big"])  # noqa: PTH208
    assert target.read_text() == "old"


class Loop(list):
    def send(self, message, body=b""):
        self.append((message, body))

    def receive(self):
        return self.pop(0)


def test_a_file_that_changes_while_it_is_read_is_sent_again(here):
    (here / "file").write_text("before")
    loop, changes = Loop(), ["and after"]
    file_stream.send(
        loop, file_stream.list_entries(here / "file"), lambda _: changes and (here / "file").write_text(changes.pop())
    )
    file_stream.receive(loop, here / "copy")
    assert (here / "copy").read_text() == "and after"


@pytest.mark.parametrize("name", ["../escaped", "/escaped"])
def test_a_name_cant_leave_its_folder(here, name):
    with pytest.raises(dlnb.Error, match="outside"):
        file_stream.receive(Loop([({"folder": "."}, b""), ({"file": name}, b"")]), here / "copy")
    assert read(here) == {}
