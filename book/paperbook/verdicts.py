"""A verdict on one claim: its fields, its cell output, and how that output is parsed."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any, Self

from paperlib.errors import PaperlibError
from paperlib.utils.validation import check_choice

# The color of each status, by its name in sphinx-design. The status text carries the meaning.
STATUS_COLORS = {
    "proved symbolically": "success",
    "checked numerically": "success",
    "reproduced": "success",
    "too close to call": "info",
    "differs in our set-up": "secondary",
    "not tested": "secondary",
    "counterexample": "danger",
    "misprinted": "warning",
    "clarification": "info",
}
STATUSES = tuple(STATUS_COLORS)
SOURCE_NAMES = {"smoothing": "Smoothing paper", "abstention": "Abstention paper", "book": "This book"}

_HEX_COLORS = {
    "success": "#1a7f37",
    "info": "#0969da",
    "secondary": "#59636e",
    "danger": "#cf222e",
    "warning": "#9a6700",
}
_NEEDS_CAUSE = ("differs in our set-up", "not tested")
_NEEDS_PUBLISHED = ("reproduced", "too close to call", "differs in our set-up", "not tested", "misprinted")
_DETAIL_LABELS = {"published": "Paper", "ours": "Ours", "cause": "Likely cause", "note": "Note"}
_TEXT_FIELDS = ("claim", "location", *_DETAIL_LABELS)
_HEADER = "Verdict: "


@dataclass(frozen=True)
class Verdict:
    """What a page concluded about one claim. `pages.verdict` documents the fields."""

    status: str
    claim: str
    source: str
    location: str = ""
    published: str = ""
    ours: str = ""
    cause: str = ""
    note: str = ""
    main: bool = False

    def __post_init__(self) -> None:
        check_choice("status", self.status, STATUSES)
        check_choice("source", self.source, SOURCE_NAMES)
        for name in _TEXT_FIELDS:
            text = getattr(self, name)
            if not isinstance(text, str):
                raise PaperlibError(f"{name} must be a string, got {text!r}")
            object.__setattr__(self, name, " ".join(text.split()))
        is_paper_claim = self.source != "book"
        is_required = {
            "claim": True,
            "location": is_paper_claim,
            "published": is_paper_claim and self.status in _NEEDS_PUBLISHED,
            "ours": self.status != "not tested",
            "cause": self.status in _NEEDS_CAUSE,
        }
        for name, required in is_required.items():
            if required and not getattr(self, name):
                raise PaperlibError(f"{name} must not be empty for status {self.status!r} and source {self.source!r}")
        if self.location and not is_paper_claim:
            raise PaperlibError(f"location must be empty for source 'book', got {self.location!r}")

    @property
    def anchor(self) -> str:
        """The HTML id of the cell output. It does not depend on any measured value."""
        identity = "\n".join([self.source, self.location, self.claim])
        return f"verdict-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"

    @property
    def attribution(self) -> str:
        """Whose claim it is, such as "Smoothing paper, §3.2, Table 2"."""
        if self.source == "book":
            return "This book's own claim"
        return f"{SOURCE_NAMES[self.source]}, {self.location}"

    def list_details(self) -> list[tuple[str, str]]:
        """Return the label and text of each non-empty field that follows the claim."""
        labels = dict(_DETAIL_LABELS)
        if self.status == "not tested":
            labels["cause"] = "Reason"
        return [(label, getattr(self, name)) for name, label in labels.items() if getattr(self, name)]

    def format_text(self) -> str:
        """Format one field per line, as `from_text` parses it."""
        lines = [_HEADER + self.status, f"source: {self.source}"]
        lines += [f"{name}: {getattr(self, name)}" for name in _TEXT_FIELDS if getattr(self, name)]
        if self.main:
            lines.append("main: yes")
        return "\n  ".join(lines)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse the output of `format_text`."""
        header, *lines = text.splitlines()
        fields = dict(line.strip().split(": ", 1) for line in lines)
        is_main = fields.pop("main", None) == "yes"
        return cls(header.removeprefix(_HEADER), main=is_main, **fields)

    def format_html(self) -> str:
        """Format a card. Its styles are inline, because a notebook viewer has none of the site's style sheets."""
        color = _HEX_COLORS[STATUS_COLORS[self.status]]
        card_style = (
            f"margin: 0.4em 0; padding: 0.5em 0.8em; border-left: 4px solid {color}; line-height: 1.5; "
            "background-color: rgba(128, 128, 128, 0.08); overflow-wrap: anywhere; scroll-margin-top: 5rem"
        )
        badge_style = f"padding: 0.1em 0.5em; border-radius: 0.3em; color: #fff; background-color: {color}"
        lines = [
            f'<div id="{self.anchor}" class="verdict tex2jax_ignore mathjax_ignore" style="{card_style}">',
            f'<div style="font-size: 0.9em"><b style="{badge_style}; white-space: nowrap">{self.status}</b>',
            f"{escape(self.attribution)}</div>",
            f'<div style="margin: 0.3em 0">{escape(self.claim)}</div>',
        ]
        for label, text in self.list_details():
            lines.append(f'<div style="font-size: 0.9em"><b>{label}:</b> {escape(text)}</div>')
        return "\n".join([*lines, "</div>"])


def parse_verdicts(outputs: Iterable[Mapping[str, Any]]) -> list[Verdict]:
    """Return the verdicts among a notebook cell's `outputs`, in order."""
    texts = [output["data"].get("text/plain", "") for output in outputs if output["output_type"] == "display_data"]
    return [Verdict.from_text(text) for text in texts if text.startswith(_HEADER)]
