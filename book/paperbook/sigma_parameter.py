"""The parameter `sigma` of a page whose main noise level has another name."""

from paperlib.errors import PaperlibError
from paperlib.utils.validation import check_positive


def resolve_sigma(sigma: float | None, name: str, value: float | None, default: float) -> float:
    """Return the noise level that `sigma` or the parameter `name` sets, or `default` if both are None.

    Raises:
        PaperlibError: If both `sigma` and `value` are set, or the one that is set is not a positive number.
    """
    if sigma is None:
        return default if value is None else check_positive(name, value)
    if value is not None:
        raise PaperlibError(
            f"sigma and {name} set the same noise level, got sigma = {sigma} and {name} = {value}. Pass only one"
        )
    return check_positive("sigma", sigma)
