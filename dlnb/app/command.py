"""The `dlnb` command."""

import argparse

from dlnb.app import clusters, profiling


def main() -> None:
    parser = argparse.ArgumentParser("dlnb", description="Deep learning from a notebook.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    profiling.add_to(commands)
    clusters.add_to(commands)
    options = parser.parse_args()
    options.run(options)
