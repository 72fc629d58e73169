import re

from dlnb.core.events import Confusion
from dlnb.ui.content import confusion_table


def test_one_mistake_among_many_is_not_rounded_to_all_right():
    html = confusion_table.html(Confusion(2, (0, 1), ((812, 1), (0, 21)), (813, 21)), 1)
    assert re.findall(r">(\d+%)<", html) == ["99%", "100%"]
