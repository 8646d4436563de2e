"""Muon (Jordan et al., 2024) for convolution filters that a batch norm follows."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

_MAX_STREAMS = 8


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` toward 1 by three Newton–Schulz steps, with Jordan et al.'s coefficients."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide_matrix = matrix.T if is_tall else matrix
    wide_matrix = wide_matrix / wide_matrix.norm().clamp(min=1e-7)
    for _ in range(3):
        gram = wide_matrix @ wide_matrix.T
        wide_matrix = torch.addmm(
            wide_matrix, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), wide_matrix, beta=3.4445
        )
    return wide_matrix.T if is_tall else wide_matrix


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov steps, with each layer's filters held at a fixed norm.

    torch.optim.Muon takes only matrices, and always multiplies in bfloat16, which is slow on most laptops.
    """

    def __init__(self, filters: Sequence[Tensor], lr: float | Tensor, momentum: float, dtype: torch.dtype) -> None:
        super().__init__(filters, {"lr": lr, "momentum": momentum})
        self.dtype = dtype
        # One layer's matrices cannot saturate a GPU, so the layers' updates run concurrently.
        self._streams = [torch.cuda.Stream(weight.device) for weight in filters[:_MAX_STREAMS] if weight.is_cuda]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        for weight, side_stream in zip(group["params"], cycle(self._streams or [None]), strict=False):
            with torch.cuda.stream(side_stream) if side_stream else nullcontext():
                self._update_filters(weight, group["lr"], group["momentum"])
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def _update_filters(self, weight: Any, lr: float | Tensor, momentum: float) -> None:
        if weight.grad is None:  # A frozen or unused layer.
            return
        # One row per filter. Under channels-last these are views.
        gradient = weight.grad.movedim(1, -1).flatten(1)
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(gradient)
        velocity = state["velocity"].mul_(momentum).add_(gradient)
        update = _orthogonalize(gradient.add(velocity, alpha=momentum).to(self.dtype))
        filters = weight.movedim(1, -1)
        filters.mul_(len(weight) ** 0.5 / weight.norm())
        filters.sub_(update.reshape(filters.shape).to(weight.dtype) * lr)
