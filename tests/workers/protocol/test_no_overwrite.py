"""The rule that every fetch obeys, on plain folders."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlnb.workers.protocol import no_overwrite

CONTENTS = st.sampled_from([b"", b"1", b"10", b"1\n", b"1\n2\n"])
FOLDERS = st.dictionaries(st.sampled_from(["a", "b", "in/a", "in/b"]), CONTENTS, min_size=1, max_size=3)
RESULTS = st.one_of(CONTENTS.map(lambda content: {".": content}), FOLDERS)


def plant(path, result):
    for name, content in result.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def read(path):
    return {str(each.relative_to(path)): each.read_bytes() for each in [path, *path.rglob("*")] if each.is_file()}


@given(st.lists(RESULTS, min_size=1, max_size=5))
def test_no_result_is_lost_or_mixed_and_a_second_fetch_makes_no_copy(results):
    with tempfile.TemporaryDirectory() as name:
        here = Path(name, "here")

        def fetch(number, result):
            return no_overwrite.place(plant(Path(name, number), result), no_overwrite.numbered(here / "out"))

        places = [fetch(f"first-{number}", result) for number, result in enumerate(results)]
        before = read(here)
        assert all(result.items() <= read(place).items() for result, place in zip(results, places, strict=True))
        assert all(read(place) in results for place in here.iterdir())
        for number, result in enumerate(results):
            assert result.items() <= read(fetch(f"second-{number}", result)).items()
        assert read(here) == before


@pytest.mark.parametrize(
    ("old", "new", "in_place"), [(b"1\n", b"1\n2\n", True), (b"1", b"10", False), (b"1\n2\n", b"1\n", False)]
)
def test_only_a_log_that_has_gained_lines_is_brought_up_to_date(tmp_path, old, new, in_place):
    log = plant(tmp_path / "log.csv", {".": old})
    place = no_overwrite.place(plant(tmp_path / "new", {".": new}), no_overwrite.numbered(log), may_grow=True)
    assert place.name == ("log.csv" if in_place else "log.2.csv") and place.read_bytes() == new
    assert in_place or log.read_bytes() == old


def test_an_update_has_a_whole_checkpoint_in_place_at_every_moment(tmp_path, monkeypatch):
    def is_whole():
        return (folder / (folder / "manifest").read_text()).exists()

    folder = plant(tmp_path / "saved", {"manifest": b"weights-1", "weights-1": b"1", "notes": b"mine"})
    earlier = {name: [no_overwrite.stamp_of(folder / name)] for name in ("manifest", "weights-1")}
    new, seen, move = plant(tmp_path / "new", {"manifest": b"weights-2", "weights-2": b"2"}), [], no_overwrite._move
    monkeypatch.setattr(no_overwrite, "_move", lambda *paths: (move(*paths), seen.append(is_whole())))
    assert no_overwrite.can_update(new, folder, earlier) and not no_overwrite.can_update(new, folder, {})
    no_overwrite.update(new, folder, earlier, last="manifest")
    assert seen == [True, True] and read(folder) == {"manifest": b"weights-2", "weights-2": b"2", "notes": b"mine"}


def test_a_result_moves_to_another_file_system(tmp_path):
    if not Path("/dev/shm").is_dir() or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("This machine has no second file system for tests.")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        place = no_overwrite.place(plant(Path(other, "new"), {"in/a": b"1"}), [tmp_path / "out"])
    assert read(tmp_path) == {"out/in/a": b"1"} and list(tmp_path.iterdir()) == [place]
