import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlnb.core.errors import BadValue
from dlnb.pipeline.magic import GPIPE
from dlnb.ui.magics.magic_line import parse

NAMES = {"m": "MODEL", "d": "DATA", "n": 3, "adam": "MINE", "epoch": 7, "home": Path("/a b"), "odd": "{n} $n --x"}


def read(line):
    return parse(line, GPIPE.positionals, GPIPE.flags, NAMES)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--epochs n --lr 1e-3 --batch_size=32", {"epochs": 3, "lr": 0.001, "batch_size": 32}),
        ("--steps n * 2 --seed -1 # --epochs 4", {"steps": 6, "seed": -1}),
        ("--loss mse --optimizer adam", {"loss": "mse", "optimizer": "MINE"}),
        ("--on g5-2xlarge --loss n-1", {"on": "g5-2xlarge", "loss": 2}),
        ("--optimizer 'adam'", {"optimizer": "adam"}),
        ("--balance 2,3 --chunks auto", {"balance": (2, 3), "chunks": "auto"}),
        ("--balance [n, 1] --schedule 1f1b", {"balance": [3, 1], "schedule": "1f1b"}),
        ("--devices cuda:0,cuda:1", {"devices": "cuda:0,cuda:1"}),
        ("--balance blocks.2,head --memory 2 GiB", {"balance": "blocks.2,head", "memory": "2 GiB"}),
        ("--balance home --best max:f1", {"balance": "home", "best": "max:f1"}),
        ("--balance n,n --metrics {'top': n}", {"balance": (3, 3), "metrics": {"top": 3}}),
        ("--devices 0,1", {"devices": (0, 1)}),
        ("--val-every epoch --save-every 1h30m", {"val_every": "epoch", "save_every": "1h30m"}),
        ("--save-every {n * 2} --save {home}", {"save_every": 6, "save": Path("/a b")}),
        ("--save runs/{n:02d}-$n", {"save": "runs/03-$n"}),
        ("--save 'my runs/#1'", {"save": "my runs/#1"}),
        ("--save x{odd}", {"save": "x{n} $n --x"}),
        ("--val ({'a': 1}, 'b --c')", {"val": ({"a": 1}, "b --c")}),
        ("--resume --no-progress --background off", {"resume": True, "progress": False, "background": False}),
        ("--progress plain --resume {n > 5}", {"progress": "plain", "resume": False}),
    ],
)
def test_values(flags, keywords):
    assert read(f"m d {flags}") == (["MODEL", "DATA"], keywords)


def test_flags_may_come_first_and_a_lambda_sees_the_notebook():
    args, keywords = read("--resume --prepare lambda batch: batch * n m d")
    assert (args, keywords["resume"], keywords["prepare"](2)) == (["MODEL", "DATA"], True, 6)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m", "DATA is missing"),
        ("m d --epoch 3", "no flag --epoch. Did you mean --epochs"),
        ("m d -lr 3", "Did you mean --lr"),
        ("m d \N{EM DASH}stages 2", "Did you mean --stages"),
        ("m d epochs=3", "one word too many. Did you mean --epochs"),
        ("m d --epochs", "needs a value"),
        ("m d --lr 1 --lr 2", "given twice"),
        ("m (d --lr 1", r"closing \) is missing"),
        ("m d --val hom", "hom is not defined. Did you mean home"),
        ("m d --chunks atuo", "Did you mean auto"),
        ("m d --lr 1e", "not a Python expression"),
        ("1/0 d --nonsense", "no flag --nonsense"),
    ],
)
def test_mistakes(line, words):
    with pytest.raises(ValueError, match=words):
        read(line)


def test_a_sole_argument_may_have_spaces():
    assert parse("n * 2 > 5 --epochs n + 1", ["labels"], GPIPE.flags, NAMES) == ([True], {"epochs": 4})
    with pytest.raises(ValueError, match="one word too many"):
        parse("n epochs=3", ["labels"], GPIPE.flags, NAMES)


PIECES = [
    "m",
    "d",
    "--save",
    "--loss",
    "--resume",
    "--no-resume",
    "=",
    "'",
    "{",
    "}",
    "(",
    ")",
    "#",
    "\\",
    " ",
    " ",
    " ",
]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_line_is_read_or_refused(rest):
    with contextlib.suppress(BadValue):
        assert len(read(f"m d {rest}")[0]) == 2
