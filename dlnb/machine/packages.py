"""What is installed, found without importing it."""

from importlib import metadata


def version(name: str) -> str:
    """'' if there is none."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""
