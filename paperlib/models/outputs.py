"""Extracting logits from a model's output."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn


def get_model_dtype(model: nn.Module) -> torch.dtype:
    """Return the dtype of the first floating-point parameter or buffer, or float32 if there is none."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


def extract_logits(output: Any) -> Any:
    """Return the tensor in a model's `output`: itself, its `logits`, its `pooler_output` or its only element."""
    if isinstance(output, Tensor | fx.Proxy):
        return output
    for name in ("logits", "pooler_output"):
        if (value := _get_field(output, name)) is not None:
            return value
    return output[0] if isinstance(output, tuple | list) and len(output) == 1 else output


def is_pooled_output(output: Any) -> bool:
    """Return whether `extract_logits` takes an encoder's pooled features from `output`."""
    return _get_field(output, "logits") is None and _get_field(output, "pooler_output") is not None


def _get_field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def compute_logits(model: Callable[[Tensor], Any], batch: Tensor) -> Any:
    """Return the logits of `model` on `batch`, without the axes of length 1 that a final convolution leaves."""
    logits = extract_logits(model(batch))
    return logits.flatten(1) if isinstance(logits, Tensor) and set(logits.shape[2:]) == {1} else logits
