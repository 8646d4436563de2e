"""Summaries as text, JSON, CSV, LaTeX or HTML. Each formatter escapes the names that users supply."""

import json
from collections.abc import Sequence

from paperlib.errors import sanitize_text
from paperlib.reporting.latex import escape_latex, format_latex_comment, format_latex_name, format_latex_row
from paperlib.reporting.summary import Summary
from paperlib.reporting.tables import (
    NORM_TITLES,
    Table,
    escape_html,
    format_csv_table,
    format_html_table,
    format_radius,
    format_text_table,
)

_METRIC_TITLES = {
    "accuracy": "accuracy",
    "acr_l1": "ℓ1 ACR",
    "acr_l2": "ℓ2 ACR",
    "acr_linf": "ℓ∞ ACR",
    "acr_constant_l1": "ℓ1 ACR, constant answer",
    "acr_constant_l2": "ℓ2 ACR, constant answer",
    "acr_constant_linf": "ℓ∞ ACR, constant answer",
    "change_l2": "change in ℓ2 ACR",
}
_TABLE_METRICS = ("accuracy", "acr_l1", "acr_l2", "acr_linf", "change_l2")
_FORMAT_SPECS = {"accuracy": ".1%", "change_l2": "+.3f", "acr_linf": ".5f", "acr_constant_linf": ".5f"}
_LEGEND = "Brackets are 95% intervals over images. A change is from the first row, paired by image."


def format_json(summaries: Sequence[Summary]) -> str:
    """Format one summary as a JSON object, or several as an array."""
    return json.dumps(summaries if len(summaries) > 1 else summaries[0], indent=1)


def format_text(summaries: Sequence[Summary]) -> str:
    """Format one summary in detail, or several as aligned tables."""
    if len(summaries) == 1:
        return _format_details(summaries[0])
    blocks = map(format_text_table, _build_tables(summaries))
    notes = [_LEGEND, *map(_format_provenance, summaries)]
    return "\n\n".join([*blocks, "\n".join(notes)])


def format_csv(summaries: Sequence[Summary]) -> str:
    """Format the summaries as CSV, with one row each."""
    rows = []
    for summary in summaries:
        row = {"name": summary["name"], "images": summary["images"], "abstained": summary["abstained"]}
        for key in _list_metric_keys(summary):
            low, high = summary[f"{key}_interval"] or ("", "")
            row |= {key: summary[key], f"{key}_low": low, f"{key}_high": high}
        for key in (f"certified_accuracy_{norm}" for norm in NORM_TITLES):
            row |= {f"{key}_{radius}": value for radius, value in summary.get(key, {}).items()}
        rows.append(row)
    metric_columns = list(dict.fromkeys(column for row in rows for column in row))
    setting_columns = ["guarantee", "caption", "device", "n"]
    table: list[Sequence[object]] = [metric_columns + setting_columns]
    for row, summary in zip(rows, summaries, strict=True):
        table.append([row.get(key, "") for key in metric_columns] + [summary.get(key, "") for key in setting_columns])
    return format_csv_table(table)


def format_latex(summaries: Sequence[Summary], latex_names: bool = False) -> str:
    """Format the summaries as `tabular` environments that need no package. `latex_names` leaves names unescaped."""
    lines = [format_latex_comment(note) for note in (_LEGEND, *map(_format_provenance, summaries))]
    for header, *rows in _build_tables(summaries):
        titles = format_latex_row(map(escape_latex, header))
        titles = titles.replace(r"$\ell$1", r"$\ell_1$").replace(r"$\ell$2", r"$\ell_2$")
        titles = titles.replace(r"$\ell$$\infty$", r"$\ell_\infty$")
        alignment = "l" + "r" * (len(header) - 1)
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", titles, r"\hline"]
        for name, *cells in rows:
            lines.append(format_latex_row([format_latex_name(name, latex_names), *map(escape_latex, cells)]))
        lines += [r"\hline", r"\end{tabular}", ""]
    return "\n".join(lines).rstrip()


def format_html(summaries: Sequence[Summary]) -> str:
    """Format the summaries as an HTML fragment."""
    tables = [format_html_table([list(map(escape_html, row)) for row in table]) for table in _build_tables(summaries)]
    notes = "".join(f"<li>{escape_html(_format_provenance(summary))}</li>" for summary in summaries)
    return "\n".join([*tables, f"<p>{_LEGEND}</p>", f"<details><summary>Settings</summary><ul>{notes}</ul></details>"])


FORMATTERS = {"text": format_text, "json": format_json, "csv": format_csv, "latex": format_latex, "html": format_html}


def _format_details(summary: Summary) -> str:
    """Format every figure of one summary, one per line."""
    rows = [("images", f"{summary['images']:,}"), ("abstained", f"{summary['abstained']:.1%}")]
    if skipped_count := summary.get("given_up"):
        rows.append(("", f"(overstated: it includes {skipped_count} misclassified images that were skipped)"))
    for key in _list_metric_keys(summary):
        text = _format_metric(key, summary[key])
        if interval := summary[f"{key}_interval"]:
            text += f"   95% interval {_format_metric(key, interval[0])} to {_format_metric(key, interval[1])}"
        rows.append((_METRIC_TITLES[key], text))
    if dominated_count := summary.get("cut_short"):
        rows.append(("", f"(understated: on {dominated_count} images, one component stopped the other early)"))
    curves = _get_curves(summary)
    if curves:
        radius_titles = _format_radius_titles(next(iter(curves.values())))
        width = max(7, 1 + max(map(len, radius_titles)))
        rows.append(("radius", "".join(title.ljust(width) for title in radius_titles)))
        for norm, curve in curves.items():
            values = "".join(f"{value:<{width}.1%}" for value in curve.values())
            rows.append((f"certified in {NORM_TITLES[norm]}", values))
    if "evaluations" in summary:
        rows.append(("forward passes", f"{summary['evaluations']:,} in {summary['seconds']:.0f} s"))
    if "device" in summary:
        rows.append(("device", sanitize_text(summary["device"])))
    if "guarantee" in summary:
        rows.append(("guarantee", summary["guarantee"]))
    heading = [sanitize_text(summary[key]) for key in ("path", "caption") if key in summary]
    return "\n".join([*heading, *(f"  {name:<25}{value}".rstrip() for name, value in rows)])


def _build_tables(summaries: Sequence[Summary]) -> list[Table]:
    """Return a table of the averages, then one of certified accuracy for each norm that any summary has."""
    keys = [key for key in _TABLE_METRICS if any(key in summary for summary in summaries)]
    averages = [["run", "images", "n", *(_METRIC_TITLES[key] for key in keys)]]
    for summary in summaries:
        counts = [f"{summary[key]:,}" if key in summary else "unknown" for key in ("images", "n")]
        averages.append([sanitize_text(summary["name"]), *counts, *(_format_cell(summary, key) for key in keys)])
    tables = [averages]
    for norm in ("l2", "l1", "linf"):
        key = f"certified_accuracy_{norm}"
        curves = [(summary["name"], summary[key]) for summary in summaries if key in summary]
        if curves:
            header = [f"certified at {NORM_TITLES[norm]} radius", *_format_radius_titles(curves[0][1])]
            rows = [[sanitize_text(name), *(f"{value:.1%}" for value in curve.values())] for name, curve in curves]
            tables.append([header, *rows])
    return tables


def _get_curves(summary: Summary) -> dict[str, dict[str, float]]:
    """Return the certified accuracy by radius, for each norm that `summary` has."""
    curves = {norm: summary.get(f"certified_accuracy_{norm}") for norm in NORM_TITLES}
    return {norm: curve for norm, curve in curves.items() if curve}


def _format_radius_titles(curve: dict[str, float]) -> list[str]:
    return [format_radius(float(radius)) for radius in curve]


def _list_metric_keys(summary: Summary) -> list[str]:
    return [key for key in _METRIC_TITLES if key in summary]


def _format_metric(key: str, value: float) -> str:
    return format(value, _FORMAT_SPECS.get(key, ".3f"))


def _format_cell(summary: Summary, key: str) -> str:
    """Format the metric `key` with its interval in brackets. The cell is empty if `summary` lacks the metric."""
    if key not in summary:
        return ""
    text = _format_metric(key, summary[key])
    if interval := summary[f"{key}_interval"]:
        text += f" [{_format_metric(key, interval[0])}, {_format_metric(key, interval[1])}]"
    return text


def _format_provenance(summary: Summary) -> str:
    """Format the name, settings, guarantee and device of `summary` as one line."""
    sentences = [f"{summary['name']}:", summary.get("caption", "A log, whose n and data are unknown.")]
    if "guarantee" in summary:
        sentences.append(f"Guarantee: {summary['guarantee']}.")
    if "device" in summary:
        sentences.append(f"Computed on {summary['device']}.")
    if "unequal_settings" in summary:
        sentences.append(f"Not paired with the first row, which differs in {', '.join(summary['unequal_settings'])}.")
    return sanitize_text(" ".join(filter(None, sentences)))
