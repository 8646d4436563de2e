"""Mapping a data set's classes to a model's outputs. An ambiguous mapping is an error."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from paperlib.data.dataset import MAX_CLASSES, Dataset
from paperlib.errors import PaperlibError
from paperlib.storage.files import translate_read_errors

_CLASSES_FILE_HINT = "give --classes a file that names the model's classes in order, one to a line"
_MAX_CLASSES_FILE_BYTES = 100 * MAX_CLASSES
_SIGNIFICANCE_LEVEL = 1e-6


def parse_classes(value: str) -> int | list[str]:
    """Parse the value of --classes: a class count, or the path of a file with one class name per line."""
    if value.isdecimal():
        return int(value)
    path = Path(value)
    with translate_read_errors(path, "a UTF-8 list of classes"):
        if path.stat().st_size > _MAX_CLASSES_FILE_BYTES:
            raise PaperlibError(
                f"{path} is larger than the limit of {_MAX_CLASSES_FILE_BYTES:,} bytes for a list of classes"
            )
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def match_classes(
    dataset: Dataset,
    output_count: int,
    model_class_names: Sequence[str] | None,
    declared_classes: int | Sequence[str] | None,
) -> tuple[int, ...] | None:
    """Return the model's output index for each class of `dataset`, or None if that mapping is the identity.

    Args:
        dataset: The data whose classes are mapped.
        output_count: The number of the model's outputs.
        model_class_names: The class names stored with the model, if any.
        declared_classes: The value of --classes, which overrides `model_class_names`. It is the model's class
            names, or their count, which declares that the data's class numbers are the model's.

    Raises:
        PaperlibError: If the mapping is ambiguous, or the model has no output for some class.
    """
    if declared_classes is not None:
        declared_count = declared_classes if isinstance(declared_classes, int) else len(declared_classes)
        if declared_count != output_count:
            raise PaperlibError(f"--classes gives {declared_count:,} classes, but the model has {output_count:,}")
        model_class_names = None if isinstance(declared_classes, int) else declared_classes

    class_names = dataset.class_names
    has_numeric_names = _are_numeric(class_names)
    if not class_names and not dataset.builtin_info and _are_numeric(model_class_names):
        # The model was trained on directories that have these numbers as names.
        class_names = [str(index) for index in range(dataset.class_count)]
    # Numeric names are output indices if the model's own class names include none of them.
    names_are_indices = (
        has_numeric_names and not declared_classes and set(class_names or ()).isdisjoint(model_class_names or ())
    )
    count_mismatch = f"the model has {output_count:,} classes, but {dataset.source} has {dataset.class_count:,}"

    if class_names and model_class_names and not names_are_indices:
        mapping = _match_by_name(class_names, model_class_names)
    elif class_names and has_numeric_names:
        mapping = tuple(map(int, class_names))
        if not declared_classes and mapping != tuple(range(output_count)):
            raise PaperlibError(
                f"{count_mismatch}, named by numbers that may not be its own: give --classes {output_count} if they "
                "are, or else a file that names the model's classes in order"
            )
    else:
        mapping = tuple(range(dataset.class_count))
        if not declared_classes and _has_fewer_classes(dataset, output_count):
            hint = _CLASSES_FILE_HINT if class_names else f"give --classes {output_count} if that is meant"
            raise PaperlibError(f"{count_mismatch}: {hint}")

    if max(mapping) >= output_count:
        if dataset.class_count > output_count:
            raise PaperlibError(count_mismatch)
        raise PaperlibError(f"the model has no class {max(mapping)}")
    return None if mapping == tuple(range(len(mapping))) else mapping


def _are_numeric(names: Sequence[str] | None) -> bool:
    if not names:
        return False
    return all(name.isdecimal() for name in names)


def _normalize_name(name: str) -> str:
    """Normalize case, separators and Unicode form. macOS stores accents in directory names decomposed."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _match_by_name(class_names: Sequence[str], model_class_names: Sequence[str]) -> tuple[int, ...]:
    if list(class_names) == list(model_class_names):
        return tuple(range(len(class_names)))
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(model_class_names):
        indices_by_name.setdefault(_normalize_name(name), []).append(index)
    mapping = []
    for name in class_names:
        indices = indices_by_name.get(_normalize_name(name), [])
        if len(indices) != 1:
            quantity = "several classes" if indices else "no class"
            raise PaperlibError(
                f"the model has {quantity} named {name!r}: {_CLASSES_FILE_HINT}, or their count to match by order"
            )
        mapping.append(indices[0])
    return tuple(mapping)


def _has_fewer_classes(dataset: Dataset, output_count: int) -> bool:
    """Return whether `dataset` has fewer classes than `output_count`, beyond what sampling explains.

    A small data set with integer labels may lack the highest labels by chance.
    """
    if dataset.class_count >= output_count:
        return False
    if dataset.builtin_info or dataset.class_names:
        return True
    image_count = sum(dataset.count_images(split) for split in dataset.reader.split_names)
    p_value = (dataset.class_count / output_count) ** image_count
    return p_value < _SIGNIFICANCE_LEVEL
