"""Certification and prediction logs: a table with columns such as idx, label, predict, radius, correct and time."""

import csv
import json
import math
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Decimal
from functools import partial
from pathlib import Path

import numpy as np

from paperlib.errors import PaperlibError
from paperlib.smoothing.metrics import CertificationMetrics
from paperlib.smoothing.norms import NORMS
from paperlib.storage.files import translate_read_errors
from paperlib.utils.progress import print_notice
from paperlib.utils.typing import FloatArray, IntArray

_PREDICTION_COLUMNS = ("predict", "final_predict", "final_prediction")
_RADIUS_COLUMNS = {"radius": "l2", "final_l2_radius": "l2", "final_l1_radius": "l1"}
_USED_COLUMNS = {"idx", "label", "norm", "guarantee", *_PREDICTION_COLUMNS, *_RADIUS_COLUMNS}
# The conditions in the column `guarantee`, where a plus sign joins them.
_MAY_ABSTAIN = "class-or-abstain"  # A hybrid's radii.
_BOX_CONSTRAINED = "in-box"  # ℓ1 radii that cover only perturbed inputs in [0, 1].
MAX_LOG_BYTES = 2**28
_MAX_HEADER_OFFSET = 100
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_NUMBER_CHARACTERS = re.compile(r"[-+.e0-9]*")  # With only these, `float` accepts just what _NUMBER_PATTERN does.
_NEGATIVE_PATTERN = re.compile(r"\((.+)\)|(.+)-")  # The accounting formats (1) and 1-.


@dataclass(frozen=True)
class CertificationLog:
    """One row per image. `index` is None if the log does not identify its images."""

    index: IntArray | None
    true_labels: IntArray
    predicted: IntArray
    radii: dict[str, FloatArray]  # By norm. A prediction log has none.
    may_abstain: bool = False  # Whether the classifier may abstain within the radius, as a hybrid may.
    is_box_constrained: bool = False  # Whether the ℓ1 radii cover only perturbed inputs in [0, 1].

    @property
    def metrics(self) -> CertificationMetrics:
        return CertificationMetrics.from_predictions(self.predicted, self.true_labels, **self.radii)

    def format_text(self, seconds: FloatArray) -> str:
        """Format a log with one norm. Each radius is rounded down, so the file never claims more than was proved."""
        assert self.index is not None
        [(norm, radii)] = self.radii.items()
        constants = {} if norm == "l2" else {"norm": norm}
        conditions = {_MAY_ABSTAIN: self.may_abstain, _BOX_CONSTRAINED: self.is_box_constrained}
        if any(conditions.values()):
            constants["guarantee"] = "+".join(condition for condition, applies in conditions.items() if applies)
        rows: list[list[object]] = [["idx", "label", "predict", "radius", "correct", "time", *constants]]
        columns = self.index, self.true_labels, self.predicted, radii, self.metrics.correct, seconds
        for index, label, prediction, radius, correct, duration in zip(*map(np.ndarray.tolist, columns), strict=True):
            rounded_radius = Decimal(radius).quantize(Decimal("0.000001"), ROUND_FLOOR)
            rows.append(
                [index, label, prediction, rounded_radius, f"{correct:d}", f"{duration:.3f}", *constants.values()]
            )
        return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def read_log(path: Path) -> CertificationLog:
    """Read a log from a text file or an Excel workbook. The separator is detected, and title rows are skipped."""
    with translate_read_errors(path, "a certification log"):
        _check_size(path, path.stat().st_size)
        line_numbers, columns = _read_columns(path)
    if not line_numbers:
        raise PaperlibError(f"{path} has a header but no rows")

    def parse_column(name: str) -> FloatArray:
        return _parse_column(path, line_numbers, name, columns[name])

    norms = set(columns.get("norm", ["l2"]))
    if norms not in [{norm} for norm in NORMS]:
        raise PaperlibError(f"{path}: the norm must be l1, l2 or linf throughout, got {', '.join(sorted(norms))}")
    norm_by_column = _RADIUS_COLUMNS | {"radius": norms.pop()}
    radii = {norm: parse_column(name) for name, norm in norm_by_column.items() if name in columns}
    true_labels = parse_column("label").astype(np.int64)
    predicted = parse_column(next(name for name in _PREDICTION_COLUMNS if name in columns)).astype(np.int64)
    conditions = {condition for cell in set(columns.get("guarantee", [])) for condition in cell.split("+")}
    is_box_constrained = _BOX_CONSTRAINED in conditions
    # The first paper's code names the column final_prediction only for its hybrid.
    may_abstain = "final_prediction" in columns or _MAY_ABSTAIN in conditions
    index = _parse_index(columns.get("idx", [""]))
    if not np.isfinite(index).all():
        return CertificationLog(None, true_labels, predicted, radii, may_abstain, is_box_constrained)
    last_rows = _select_last_rows(path, index.astype(np.int64), true_labels)
    radii = {norm: values[last_rows] for norm, values in radii.items()}
    return CertificationLog(
        index[last_rows].astype(np.int64),
        true_labels[last_rows],
        predicted[last_rows],
        radii,
        may_abstain,
        is_box_constrained,
    )


def _read_columns(path: Path) -> tuple[list[int], dict[str, list[str]]]:
    """Return the line number of each data row, and the cells of each column in `_USED_COLUMNS`."""
    read_rows = _read_workbook_rows if zipfile.is_zipfile(path) else _read_text_rows
    header_index, lines = read_rows(path)
    header = next(lines)
    while not header[-1]:
        header.pop()
    column_indices = {name: index for index, name in enumerate(header) if name in _USED_COLUMNS}
    columns: dict[str, list[str]] = {name: [] for name in column_indices}
    line_numbers = []
    for line_number, cells in enumerate(lines, header_index + 2):
        # Concatenated logs repeat the header, and a pasted one may keep its code fence.
        if not any(cells) or cells[: len(header)] == header or cells == ["```"]:
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise PaperlibError(f"{path}, line {line_number}: {len(cells)} fields, but the header has {len(header)}")
        if line_number == header_index + 2 and not any(character.isdigit() for character in "".join(cells)):
            continue  # A row of units.
        line_numbers.append(line_number)
        for name, index in column_indices.items():
            columns[name].append(cells[index])
    return line_numbers, columns


def _parse_index(cells: list[str]) -> FloatArray:
    """Return NaN for a cell that is not an integer. 1,000 is a thousand unless every cell has such a separator."""
    if not "".join(cells).isdigit() and not all(re.search("[,.]", cell) for cell in cells):
        cells = [re.sub(r"[,.'\s](?=\d{3}\b)", "", cell) for cell in cells]
    return _parse_integers(cells)


def _select_last_rows(path: Path, index: IntArray, true_labels: IntArray) -> IntArray:
    """Return the number of each image's last row. A restarted job logs some images again."""
    if (np.diff(np.sort(index)) > 0).all():
        return np.arange(len(index))
    last_rows: dict[int, int] = {}
    for row, image in enumerate(index.tolist()):
        first_label = true_labels[last_rows.get(image, row)]
        if first_label != true_labels[row]:
            raise PaperlibError(
                f"{path}: idx {image} has the labels {first_label} and {true_labels[row]}: split the log"
            )
        last_rows[image] = row
    repeat_count = len(index) - len(last_rows)
    print_notice(f"{path}: {repeat_count:,} rows repeat an idx. Only the last row of each image counts.")
    return np.array(list(last_rows.values()))


def _check_size(path: Path, size: int) -> None:
    if size > MAX_LOG_BYTES:
        raise PaperlibError(f"{path} is larger than the limit of {MAX_LOG_BYTES >> 20} MB for a log")


def _normalize_cells(cells: Iterable[object]) -> list[str]:
    return ["" if cell is None else str(cell).strip().lower() for cell in cells]


def _is_header(cells: list[str]) -> bool:
    """Return whether `cells` name a label, a prediction, and either no radius or at most one in each norm."""
    norms = [_RADIUS_COLUMNS[cell] for cell in cells if cell in _RADIUS_COLUMNS]
    has_unknown_radius = not norms and any("radi" in cell for cell in cells)
    prediction_count = sum(cell in _PREDICTION_COLUMNS for cell in cells)
    return cells.count("label") == prediction_count == 1 and len(set(norms)) == len(norms) and not has_unknown_radius


def _create_header_error(path: Path) -> PaperlibError:
    return PaperlibError(
        f"{path} is not a certification log as text or .xlsx: no line names the columns "
        "label, predict and radius once each"
    )


def _read_text_rows(path: Path) -> tuple[int, Iterator[list[str]]]:
    """Return the index of the header line, and the rows from the header onward."""

    def split_line(line: str, separator: str) -> list[str]:
        if separator != " " and '"' not in line:
            return list(map(str.strip, line.lower().split(separator)))
        fields = csv.reader([line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=True)
        return _normalize_cells(next(fields, []))

    content = path.read_bytes()  # Excel saves tab-separated text as UTF-16.
    lines = content.decode(json.detect_encoding(content), "replace").splitlines()
    for header_index, line in enumerate(lines[:_MAX_HEADER_OFFSET]):
        for separator in "\t,;| ":
            if _is_header(split_line(line, separator)):
                return header_index, map(partial(split_line, separator=separator), lines[header_index:])
    raise _create_header_error(path)


def _read_workbook_rows(path: Path) -> tuple[int, Iterator[list[str]]]:
    """Return the index of the header row, and the rows from the header onward, of the one sheet with a log."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise _create_header_error(path)
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    logs_by_sheet = {}
    with path.open("rb") as file:  # Given a path, openpyxl would require an Excel suffix.
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some writers store incorrect dimensions.
            rows = [_normalize_cells(row) for row in sheet.iter_rows(values_only=True)]
            for header_index, header in enumerate(rows[:_MAX_HEADER_OFFSET]):
                if _is_header(header):
                    padded_rows = [row + [""] * (len(header) - len(row)) for row in rows[header_index:]]
                    logs_by_sheet[sheet.title] = header_index, iter(padded_rows)
                    break
    if len(logs_by_sheet) > 1:
        raise PaperlibError(f"{path} has a log on each of the sheets {', '.join(logs_by_sheet)}: save one to a file")
    if not logs_by_sheet:
        raise _create_header_error(path)
    return next(iter(logs_by_sheet.values()))


def _parse_number(text: str) -> float:
    """Parse a number, accepting a decimal comma and accounting formats. Return NaN for anything else."""
    if _NUMBER_PATTERN.fullmatch(text):
        return float(text)
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace(",", ".")
    if negative := _NEGATIVE_PATTERN.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    return float(text) if _NUMBER_PATTERN.fullmatch(text) else math.nan


def _parse_grouped_number(text: str) -> float:
    """Parse a cell of a column of integers. A comma groups thousands in 1,200, and is a decimal comma in 3,00."""
    is_grouped = "," in text and re.search(r",(?!000)\d{3}$", text)
    return _parse_number(text.replace(",", "") if is_grouped else text)


def _parse_numbers(cells: list[str], parse_cell: Callable[[str], float]) -> FloatArray:
    """Parse `cells` with `parse_cell`, or ten times as fast with `float` if they are all plain numbers."""
    if _NUMBER_CHARACTERS.fullmatch("".join(cells)):
        with suppress(ValueError):
            return np.fromiter(map(float, cells), np.float64)
    return np.fromiter(map(parse_cell, cells), np.float64)


def _parse_integers(cells: list[str]) -> FloatArray:
    """Return NaN for a cell that is not an integer."""
    values = _parse_numbers(cells, _parse_grouped_number)
    return np.where(np.isfinite(values) & (values == np.floor(values)), values, np.nan)


def _parse_column(path: Path, line_numbers: list[int], name: str, cells: list[str]) -> FloatArray:
    """Parse and validate the column `name`. No radius reaches 1000, so a comma in a radius is a decimal comma."""
    values = _parse_numbers(cells, _parse_number) if name in _RADIUS_COLUMNS else _parse_integers(cells)
    minimum = -1 if name in _PREDICTION_COLUMNS else 0
    is_valid = (minimum <= values) & (values < 2**53)
    if not is_valid.all():
        row = is_valid.argmin()
        expected = f"{'a number' if name in _RADIUS_COLUMNS else 'an integer'} of at least {minimum}"
        raise PaperlibError(f"{path}, line {line_numbers[row]}: {name} must be {expected}, got {cells[row]!r}")
    return values
