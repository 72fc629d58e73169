"""The `dlnb profile` command, which runs a script under the profiler."""

import argparse
import atexit
import contextlib
import os
import sys
import traceback
import types
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from dlnb.core.errors import Error


def add_to(commands: Any) -> None:
    about = "Run a script, and say what holds it back. The exit status is the script's."
    profile = commands.add_parser("profile", help=about, description=about, allow_abbrev=False)
    profile.add_argument("--ops", action="store_true", help="also the costliest operators and modules")
    profile.add_argument("--tune", action="store_true", help="then time likely changes on copies, for a minute")
    profile.add_argument("--interval", default="100ms", metavar="TIME", help="between two samples (default: 100ms)")
    profile.add_argument("--save", type=Path, metavar="FILE", help="where to save the recording")
    about = "a Python file, and its own arguments; or last, for the latest recording, even of a killed process"
    profile.add_argument("script", nargs=argparse.REMAINDER, help=about)
    profile.set_defaults(run=partial(_run, profile))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> NoReturn:
    options.script = options.script[options.script[:1] == ["--"] :]
    if not options.script or (options.script[0] == "last" and options.script[1:]):
        parser.error("give either a script or the word last, with dlnb's flags before it")
    try:
        _profile(options)
    except Error as error:
        parser.error(str(error).replace("`interval`", "--interval"))


def _profile(options: argparse.Namespace) -> NoReturn:
    from dlnb.profiler import api

    target = options.save and options.save.absolute()  # The script may change the working folder.
    if options.script == ["last"]:
        print(recording := api.latest())
        if target:
            recording.save(target)
        sys.exit(0)
    script = Path(options.script[0])
    if not script.is_file():
        raise Error(f"there is no file {script}")
    profile = api.Profile(options.interval, options.ops, True, script.name, options.tune)
    sys.argv, sys.path[0] = options.script, str(script.resolve().parent)
    ending: BaseException | None = None

    def finish() -> None:
        with contextlib.redirect_stdout(sys.stderr):  # The script's own output may go to a pipe.
            profile.__exit__(None, ending, None)
            try:
                if target and os.getpid() == pid:
                    profile._recording.save(target)
            except Error as error:
                print(f"{error} dlnb profile --save FILE last tries again.")

    pid, module = os.getpid(), types.ModuleType("__main__")
    module.__file__ = str(script.absolute())
    sys.modules["__main__"] = module
    profile.__enter__()
    atexit.register(finish)  # By then the script's threads have ended, and its own handlers have run.
    try:
        exec(compile(script.read_bytes(), module.__file__, "exec"), vars(module))
    except BaseException as error:
        ending = error
        if not isinstance(error, SystemExit):
            # As Python would print it, without this function's frame.
            traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    if isinstance(ending, SystemExit):
        raise ending
    sys.exit(0 if ending is None else 130 if isinstance(ending, KeyboardInterrupt) else 1)
