"""The functions that every page calls: parameter checks, the test for a simulation, and verdicts."""

import ast
from collections.abc import Collection, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from IPython.core.getipython import get_ipython
from IPython.display import display
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from paperbook.parameters import create_unknown_parameter_error
from paperbook.verdicts import Verdict
from paperlib.errors import PaperlibError
from paperlib.reporting import plots
from paperlib.reporting.plots import LINE_STYLES
from paperlib.utils.parsing import parse_number_list
from paperlib.utils.stats import FAILS, HOLDS, UNDECIDED, Estimate
from paperlib.utils.validation import check_choice, check_int

if TYPE_CHECKING:
    from paperlib.smoothing.noise import Noise

_INJECTED_CELL_PREFIX = "# Parameters\n"  # How papermill's cell begins.
_INJECTED_PATHS = ("PAPERMILL_INPUT_PATH", "PAPERMILL_OUTPUT_PATH")  # From papermill's --inject-paths.
_STATUS_BY_OUTCOME = {HOLDS: "reproduced", FAILS: "differs in our set-up", UNDECIDED: "too close to call"}


def begin(namespace: dict[str, Any]) -> None:
    """Check the parameters that papermill injected, and set the plot style.

    Call it with `globals()` just after the parameters cell. papermill itself only warns about a mistyped name, and
    then shows the default's result. From this call on, the kernel shows a `PaperlibError` without its traceback.

    Raises:
        PaperlibError: If a parameter is not declared, or its value does not have the type of its default.
    """
    if shell := get_ipython():
        shell.set_custom_exc((PaperlibError,), _show_error_message)
    cells: list[str] = namespace.get("In", [])  # IPython's record of the cells run so far.
    for index, cell in enumerate(cells):
        if not cell.startswith(_INJECTED_CELL_PREFIX):
            continue
        defaults: dict[str, ast.expr] = {}
        for earlier_cell in cells[:index]:
            defaults |= _parse_assignments(earlier_cell)
        for name in _parse_assignments(cell):
            if name in _INJECTED_PATHS:
                continue
            if name not in defaults:
                raise create_unknown_parameter_error(name, defaults)
            default = defaults[name]
            if isinstance(default, ast.Constant):
                namespace[name] = _check_parameter(name, namespace[name], default.value)
    plots.apply_style()


def _show_error_message(
    shell: Any, error_type: type, error: Exception, traceback: TracebackType, tb_offset: int | None = None
) -> None:
    shell.showtraceback((error_type, error, traceback), exception_only=True)


def _parse_assignments(cell: str) -> dict[str, ast.expr]:
    """Return the expression that `cell` assigns to each name."""
    assignments = [statement for statement in ast.parse(cell).body if isinstance(statement, ast.Assign)]
    return {ast.unparse(assignment.targets[0]): assignment.value for assignment in assignments}


def _check_parameter(name: str, value: object, default: object) -> object:
    """Return `value` if its type suits `default`. A float such as 1e5 becomes an integer if `default` is one."""
    remedy = f"Pass a value like the default: -p {name} {default}"
    if isinstance(default, bool):
        if value not in (True, False):
            raise PaperlibError(f"{name} must be True or False, got {value!r}. {remedy}")
    elif isinstance(default, int) and isinstance(value, float):
        try:
            return check_int(name, value, minimum=0)
        except PaperlibError as error:
            raise PaperlibError(f"{error}. {remedy}") from None
    elif isinstance(default, int | float) and isinstance(value, str):
        try:
            parse_number_list(name, value)  # Some pages accept several numbers where the default is one.
        except PaperlibError:
            raise PaperlibError(f"{name} must be a number, got {value!r}. {remedy}") from None
    return value


def parse_numbers(name: str, value: object, unset: Iterable[float] | None = None) -> list[float]:
    """Parse a parameter that lists numbers, without duplicates. A `value` of None gives `unset`."""
    if value is None and unset is not None:
        return list(unset)
    return list(dict.fromkeys(parse_number_list(name, value)))


def parse_names(name: str, value: object, choices: Collection[str], unset: Iterable[str] | None = None) -> list[str]:
    """Parse a list, or comma-separated text, of one or more `choices`. A `value` of None gives `unset`."""
    if value is None and unset is not None:
        return list(unset)
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(items, list) or not items:
        items = [value]
    return [check_choice(name, item, choices) for item in dict.fromkeys(items)]


def is_count_consistent(count: ArrayLike, draws: int, p: ArrayLike) -> bool:
    """Test whether every `count` out of `draws` is within four standard errors of its probability `p`.

    The test uses the exact binomial tails, so it is also valid where the expected count is small.
    """
    from scipy.stats import binom, norm

    tails = np.minimum(binom.cdf(count, draws, p), binom.sf(np.asarray(count) - 1, draws, p))
    return bool(np.all(tails >= norm.sf(4)))


def verdict(
    status: str,
    claim: str,
    *,
    source: str,
    location: str = "",
    published: str = "",
    ours: str = "",
    cause: str = "",
    note: str = "",
    main: bool = False,
) -> None:
    """Display a verdict on one claim, as the cell output that the claims ledger collects.

    Call it just after the assertions that support it, so that a false verdict is never displayed. The ledger shows
    it away from its page, so it must be complete on its own. Every text is plain: write σ and ℓ2, not TeX or Markdown.

    Args:
        status: One of these:
            "proved symbolically": sympy derives the formula.
            "checked numerically": exact cases, simulations or, for the book's own claim, an experiment agree.
            "reproduced": our experiment shows the paper's effect. The book's own is "checked numerically".
            "too close to call": our 95% interval allows either answer.
            "differs in our set-up": our experiment shows something else, which does not refute the paper.
            "not tested": our set-up cannot test the claim.
            "counterexample": the claim fails in a case that meets all its hypotheses.
            "misprinted": the text has a slip, and the page checks the correction.
            "clarification": the text allows several readings, and the page shows which one holds.
        claim: The claim, as a full sentence. Two verdicts on one page must differ in `claim` or `location`.
        source: Whose claim it is: "smoothing" or "abstention" for a paper's, and "book" for the book's own.
        location: Where the paper makes it, such as "§3.2, Table 2". Required for a paper, and empty for "book".
        published: The paper's value, or its statement in our words if it has no value at these settings. Required
            for a paper's claim that is reproduced, too close to call, different, not tested or misprinted.
        ours: Our value, or what the page checked. Required unless `status` is "not tested".
        cause: The likely cause of a difference, or the reason for no test. Required for "differs in our set-up"
            and "not tested". If a rerun can change `status`, pass it for every status that needs it.
        note: A caveat, such as a tolerance that the book chose, or a possible fault in our extracted text.
        main: Whether the reproducibility report lists it among the main claims.

    Raises:
        PaperlibError: If `status` or `source` is unknown, or a required text is empty.

    Example:
        pages.verdict(
            "differs in our set-up",
            "At β = 24, training collapses to chance accuracy.",
            source="smoothing",
            location="§3.1, Table 1",
            published="9.4% accuracy",
            ours=f"{accuracy:.1%} accuracy",
            cause="Our network is smaller, and its training starts without the regularizer.",
            main=True,
        )
    """
    if (status, source) == ("reproduced", "book"):
        status = "checked numerically"
    result = Verdict(status, claim, source, location, published, ours, cause, note, main)
    display({"text/plain": result.format_text(), "text/html": result.format_html()}, raw=True)


def status_of(estimate: Estimate, above: float = 0.0, below: float = np.inf) -> str:
    """Return the status of a paper's claim that the estimated value lies strictly between `above` and `below`."""
    return _STATUS_BY_OUTCOME[estimate.verdict(above, below)]


def plot_noise_curves(axes: Axes, noises: Iterable["Noise"], function: str, reach: float) -> None:
    """Plot each noise's `function`, "pdf" or "cdf", on [-reach, reach]."""
    z = np.linspace(-reach, reach, 801)
    for index, noise in enumerate(noises):
        axes.plot(z, getattr(noise, function)(z), LINE_STYLES[index % len(LINE_STYLES)], label=str(noise))
    axes.set(xlabel="z", ylabel={"pdf": "density", "cdf": "P(Z ≤ z)"}[function])
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1))
