"""Finds the version of an installed package without importing it."""

from importlib import metadata


def version(name: str) -> str:
    """Empty if the package is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""
