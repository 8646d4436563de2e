"""The text and CSV output of `paperlib abstain`."""

from typing import Any

from paperlib.jobs.threshold_selection import CURVE_COLUMNS, ThresholdCandidates

RATE_TITLES = {"natural_error": "natural error", "robust_error": "robust error", "abstention": "abstention"}


def format_threshold_summary(summary: dict[str, Any]) -> str:
    """Format the recommended threshold, its error rates with intervals, and the trade-off curve."""
    criterion = (
        f"an abstention budget of {summary['budget']:.1%}" if summary["budget"] else f"a cost of {summary['cost']:g}"
    )
    lines = [
        summary["caption"],
        f"Recommended: tau = {summary['tau']}, sigma = {summary['sigma']:g}, "
        f"chosen for {criterion} on {summary['validation_points']:,} validation points.",
    ]
    if not summary["tau"]:
        lines.append("At this cost, the best classifier always abstains.")
    for name, title in RATE_TITLES.items():
        low, high = summary[f"{name}_interval"]
        lines.append(f"  {title:<15}{summary[name]:6.1%}   95% interval {low:.1%} to {high:.1%}")
    lines += [
        f"Robust error is {summary['guarantee']}.",
        "",
        f"{'tau':>10}" + "".join(f"{title:>15}" for title in RATE_TITLES.values()),
    ]
    lines += [f"{row['tau']:10.4g}" + "".join(f"{row[name]:15.1%}" for name in RATE_TITLES) for row in summary["curve"]]
    return "\n".join(lines)


def format_curves_csv(candidates: ThresholdCandidates) -> str:
    """Format the whole trade-off curve of each σ as CSV."""
    rows = [CURVE_COLUMNS, *candidates.compute_curves().tolist()]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)
