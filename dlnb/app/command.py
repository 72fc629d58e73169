"""The `dlnb` command."""

import argparse

from dlnb import __version__
from dlnb.app import cluster_commands, profile_command


def main() -> None:
    parser = argparse.ArgumentParser("dlnb", description="Deep learning from a notebook.")
    parser.add_argument("--version", action="version", version=f"dlnb {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    about = "Say what this machine can do, and how to get the rest."
    commands.add_parser("doctor", help=about, description=about).set_defaults(run=_doctor)
    profile_command.add_to(commands)
    cluster_commands.add_to(commands)
    options = parser.parse_args()
    options.run(options)


def _doctor(_: argparse.Namespace) -> None:
    from dlnb.app.doctor import Report

    print(Report())
