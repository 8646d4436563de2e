"""The error for a page parameter that does not exist."""

from collections.abc import Collection
from difflib import get_close_matches

from paperlib.errors import PaperlibError


def create_unknown_parameter_error(name: str, declared: Collection[str], page_count: int = 1) -> PaperlibError:
    """Create an error that lists the parameters `declared` by `page_count` pages, and suggests the closest."""
    suggestion = "".join(f" Did you mean {match}?" for match in get_close_matches(name, declared, n=1))
    names = ", ".join(declared) or "none"
    if page_count == 1:
        return PaperlibError(f"this page has no parameter {name}.{suggestion} It takes {names}.")
    return PaperlibError(f"none of the {page_count} pages has a parameter {name}.{suggestion} They take {names}.")
