import importlib
import sys
from types import ModuleType

from dlnb.core.patches import Patches


class Base:
    inherited = 1

    def __setattr__(self, name, value):
        raise AssertionError("Keras would track this value.")

    def method(self):
        """Its docstring."""


def test_classes_modules_and_objects_get_back_exactly_what_they_had():
    owners = [type("Child", (Base,), {"own": 1}), ModuleType("module"), Base()]
    for owner in owners[1:]:
        vars(owner)["own"] = 1
    before = [dict(vars(owner)) for owner in owners]
    with Patches() as patches:
        for owner in owners:
            for name, value in [("own", 2), ("own", 3), ("inherited", 4)]:
                patches.put(owner, name, value)
            assert (owner.own, owner.inherited) == (3, 4)
    assert [dict(vars(owner)) for owner in owners] == before


def test_a_wrapper_looks_like_the_original_and_a_later_patch_by_other_code_stays():
    child = type("Child", (Base,), {})
    with Patches() as patches:
        patches.wrap(child, "method", lambda self: 1)
        assert (child().method(), child.method.__doc__) == (1, "Its docstring.")
        child.method = "theirs"
    assert child.method == "theirs"


def test_a_hook_runs_after_the_import_and_not_once_closed(tmp_path, monkeypatch):
    for name in ("imported_early", "imported_late"):
        (tmp_path / f"{name}.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    calls = []
    with Patches() as patches:
        patches.when_imported("sys", lambda: calls.append("at once"))
        patches.when_imported("imported_early", lambda: calls.append(sys.modules["imported_early"].value))
        patches.when_imported("imported_late", lambda: calls.append("too late"))
        assert calls == ["at once"]
        importlib.import_module("imported_early")
    importlib.import_module("imported_late")
    del sys.modules["imported_early"], sys.modules["imported_late"]
    assert calls == ["at once", 1]
