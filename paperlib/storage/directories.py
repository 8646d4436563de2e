"""The repository root and paperlib's home directory."""

import os
from pathlib import Path


def find_repository_root() -> Path | None:
    """Return the repository's root directory, or None if paperlib does not run from a clone."""
    root = Path(__file__).resolve().parents[2]
    return root if (root / "book" / "_toc.yml").is_file() else None


def get_home_directory() -> Path:
    """Return the directory for downloads and the user's runs.

    It is PAPERLIB_HOME if that is set, or else .paperlib in the clone or in the user's home directory.
    """
    configured_home = os.environ.get("PAPERLIB_HOME")
    if configured_home:
        return Path(configured_home).expanduser().absolute()
    return (find_repository_root() or Path.home()) / ".paperlib"
