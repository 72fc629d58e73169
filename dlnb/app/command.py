"""The `dlnb` command."""

import argparse
import sys

from dlnb import __version__
from dlnb.app import cluster_commands, profile_command


def main() -> None:
    parser = argparse.ArgumentParser("dlnb", description="Deep learning from a notebook.")
    parser.add_argument("--version", action="version", version=f"dlnb {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    about = "Say what this machine can do, and how to get the rest."
    doctor = commands.add_parser("doctor", help=about, description=about)
    doctor.add_argument("--gpu", action="store_true", help="train small models on the GPU, and check their results")
    doctor.set_defaults(run=_doctor)
    profile_command.add_to(commands)
    cluster_commands.add_to(commands)
    options = parser.parse_args()
    options.run(options)


def _doctor(options: argparse.Namespace) -> None:
    from dlnb.app.doctor import Report
    from dlnb.app.self_test.runner import Results

    if options.gpu:
        print(results := Results(lambda line: print(line, file=sys.stderr, flush=True)))
        sys.exit(int(not results.passed))
    print(Report())
