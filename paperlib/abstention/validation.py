"""Checks on feature arrays and class labels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from paperlib.errors import PaperlibError, get_first_line
from paperlib.utils.typing import IntArray

MAX_MAGNITUDE = 1e100  # Squared distances must not overflow.
_LABEL_REQUIREMENT = "labels must be all integers or all text, with none missing"


def to_numpy(values: Any) -> Any:
    """Convert a torch tensor to a NumPy array, without importing torch. Return anything else unchanged."""
    if not hasattr(values, "detach"):
        return values
    tensor = values.detach().cpu()
    if tensor.is_floating_point() and tensor.itemsize < 4:
        tensor = tensor.float()
    return tensor.numpy()


def check_finite_array(name: str, values: ArrayLike, *allowed_ndims: int) -> np.ndarray:
    """Return `values` as a finite float32 or float64 array, whose number of axes is one of `allowed_ndims`."""
    try:
        array = np.asarray(to_numpy(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise PaperlibError(f"{name} must be one array of numbers: {get_first_line(error)}") from error
    if array.dtype.kind not in "biuf":
        raise PaperlibError(f"{name} must be real numbers, got {array.dtype}")
    if array.ndim not in allowed_ndims:
        raise PaperlibError(f"{name} must have {' or '.join(map(str, allowed_ndims))} axes, got shape {array.shape}")
    if array.size and not max(abs(float(array.min())), abs(float(array.max()))) <= MAX_MAGNITUDE:
        raise PaperlibError(f"{name} must not contain NaN, infinity or values beyond {MAX_MAGNITUDE:g}")
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


def check_label_types(labels: ArrayLike) -> Any:
    """Reject a mix of text and other values, before NumPy turns a NaN into the class "nan"."""
    labels = to_numpy(labels)
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "biufUS":
        return labels
    if len({isinstance(label, str) for label in np.asarray(labels, dtype=object).flat}) > 1:
        raise PaperlibError(f"{_LABEL_REQUIREMENT}, got a mix of text and other values")
    return labels


def check_class_labels(labels: ArrayLike) -> np.ndarray:
    """Return `labels` as an array. Reject continuous and missing values, which would each become a class."""
    array = np.asarray(np.asarray(check_label_types(labels)).tolist())
    is_integral = array.dtype.kind == "f" and (np.isfinite(array) & (array == array.round())).all()
    if array.dtype.kind not in "biuUS" and not is_integral:
        raise PaperlibError(f"{_LABEL_REQUIREMENT}, got other values of dtype {array.dtype}")
    return array


def encode_labels(labels: ArrayLike, classes: np.ndarray, count: int, unseen_index: int | None = None) -> IntArray:
    """Return the index in `classes` of each of `count` labels.

    A label that is not in `classes` gets `unseen_index`, or raises PaperlibError if that is None.
    """
    array = np.asarray(check_label_types(labels))
    if array.shape not in ((count,), (count, 1)):
        raise PaperlibError(f"labels must hold one true label for each of {count} queries, got shape {array.shape}")
    label_list = array.ravel().tolist()
    class_list = classes.tolist()
    for label in set(label_list) - set(class_list):
        # A label of the wrong type, or a missing value, is invalid input and never a new class.
        is_invalid = isinstance(label, str) != isinstance(class_list[0], str) or label is None or label != label
        if unseen_index is None or is_invalid:
            listing = ", ".join(map(repr, class_list[:10]))
            if len(class_list) > 10:
                listing += ", …"
            raise PaperlibError(f"the true label {label!r} is not one of the fitted classes ({listing})")
    class_indices = {label: index for index, label in enumerate(class_list)}
    return np.array([class_indices.get(label, unseen_index) for label in label_list], dtype=np.intp)
