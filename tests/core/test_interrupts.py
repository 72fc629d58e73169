import weakref

import pytest

from dlnb.core.interrupts import never_lost


def test_an_interrupt_that_python_drops_at_the_very_end_is_raised_before_the_block_is_left():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), never_lost():
        held = set()
        reference = weakref.ref(held, interrupt)
        del held
    assert reference() is None
