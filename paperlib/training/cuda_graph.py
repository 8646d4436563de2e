"""A whole training step as one CUDA graph, checked against the eager step before it is used."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paperlib.errors import get_first_line

Step = Callable[[], Tensor]  # Updates the weights, and returns the loss.
# The largest relative error against the eager step. Compiled bf16 kernels round differently, and Adam's first update
# is only the gradient's sign. A stale batch, stale noise or a missing update gives errors near 1.
_TOLERANCES = {"loss": 0.02, "gradient": 0.3, "weight update": 0.6}
_logger = logging.getLogger(__name__)


def record_graph(step: Step) -> Step:
    """Capture `step` on the current CUDA device, and return a function that replays it. Warming up calls it twice."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        with _forbid_synchronization():  # During capture, the same fault would leave the CUDA context unusable.
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss.clone()

    return replay


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def capture_step(
    update: Callable[[Callable], Tensor],
    load_inputs: Callable[[int], None],
    step_index: int,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    try_compiling: bool,
) -> Step:
    """Return the fastest step that matches the eager one: compiled and captured, only captured, or else eager.

    `load_inputs(index)` sets the batch, random seed and learning rates of a step. `update(network)` takes that step
    through `network`. The weights, buffers and optimizer state are restored before returning.
    """
    eager_step = partial(update, model)
    # Detached, since a live autograd node would tie each weight's gradient to this stream, and break the capture.
    saved_state = {id(tensor): tensor.detach().clone() for tensor in _list_state(model, optimizers)}

    def restore_state() -> None:
        for tensor in _list_state(model, optimizers):
            # State that a trial step created starts at zero, which each optimizer treats as no state.
            tensor.detach().copy_(saved_state[id(tensor)] if id(tensor) in saved_state else torch.zeros_like(tensor))

    def measure_step(step: Step) -> dict[str, Tensor]:
        restore_state()
        load_inputs(step_index)
        loss = step()
        weights = list(model.parameters())
        return {
            "loss": loss,
            "gradient": torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None]),
            "weight update": torch.cat([(weight.detach() - saved_state[id(weight)]).flatten() for weight in weights]),
        }

    expected = measure_step(eager_step)
    selected_step: Step = eager_step
    compile_options = (True, False) if try_compiling else (False,)
    for use_compile in compile_options:
        try:
            # Another step's inputs, so that any which the graph holds as constants show up as a mismatch.
            load_inputs(step_index + 1)
            network = torch.compile(model, dynamic=False) if use_compile else model
            replay = record_graph(partial(update, network))
            reason = _describe_mismatch(measure_step(replay), expected)
        except Exception as error:  # A missing compiler or an operation that cannot be captured.
            reason = get_first_line(error)
        if reason is None:
            selected_step = replay
            break
        _logger.warning("Training without %s: %s", "torch.compile" if use_compile else "a CUDA graph", reason)
    restore_state()
    return selected_step


def _list_state(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Tensor]:
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    return [*model.parameters(), *model.buffers(), *(value for state in states for value in state.values())]


def _describe_mismatch(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name, tolerance in _TOLERANCES.items():
        # A loss may pass through zero, so its error is relative to at least 1.
        scale = expected[name].norm().clamp(min=1 if name == "loss" else 1e-30)
        error = float((actual[name] - expected[name]).norm() / scale)
        if not error <= tolerance:
            return (
                f"its {name} has a relative error of {error:.2g} against the eager step, expected at most {tolerance}"
            )
    return None
