"""Checks on synthetic inputs that a model is deterministic and batch-independent, as certificates require."""

import torch
from torch import Tensor, nn

from paperlib.errors import PaperlibError, get_first_line
from paperlib.models.outputs import compute_logits
from paperlib.models.state import get_generator_states

NONDETERMINISTIC_MESSAGE = (
    "the model's output is random, or depends on state that changes, even in evaluation mode, "
    "so its votes cannot be certified"
)
BATCH_DEPENDENT_MESSAGE = (
    "the model's output for one input depends on the rest of the batch (batch statistics, or no batch_first?), "
    "so its votes are not independent and cannot be certified"
)
_RANDOM_REPEAT_COUNT = 500  # Misses a random branch of probability 0.02 once in 24,000 checks.


def create_probe_inputs(shape: tuple[int, ...]) -> Tensor:
    """Return three fixed inputs, from pixel-like to far outside [0, 1], as noisy inputs are."""
    draws = torch.randn((3, *shape), generator=torch.Generator().manual_seed(0))
    return 0.5 + draws * torch.tensor([0.2, 1, 4]).view(3, *[1] * len(shape))


def find_mismatches(actual: Tensor, expected: Tensor, eps: float = 0.0, atol: float = 0.0) -> Tensor:
    """Return whether each row of logits differs by more than `atol` plus rounding, at a machine epsilon of `eps`.

    The scale is the top logit and the variation between rows, so a masked class cannot widen it.
    """
    actual = actual.cpu().double()
    expected = expected.cpu().double()
    max_row_difference = float((expected - expected[0]).nan_to_num(0, 0, 0).abs().max())
    max_top_logit = float(expected.amax(1).nan_to_num(0, 0, 0).abs().max())
    rtol = max(1e-4, 8 * eps)
    atol += rtol * max_row_difference + 8 * eps * max_top_logit
    return ~torch.isclose(actual, expected, rtol, atol, equal_nan=True).all(1)


def are_logits_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether the logits are equal up to float32 rounding."""
    return actual.shape == expected.shape and not find_mismatches(actual, expected).any()


def validate_model(model: nn.Module, probe: Tensor) -> Tensor:
    """Return the model's logits on `probe`, of shape [batch, classes].

    Raises:
        PaperlibError: If the model fails, is nondeterministic, or has outputs that depend on other rows of the batch.
    """
    generator_states = get_generator_states(model, probe.device)
    logits = _compute_checked_logits(model, probe)
    # A random branch may be rare and shared by a whole batch. But some models draw numbers that they do not use.
    repeat_count = 1 if get_generator_states(model, probe.device) == generator_states else _RANDOM_REPEAT_COUNT
    if not all(are_logits_close(_compute_checked_logits(model, probe), logits) for _ in range(repeat_count)):
        raise PaperlibError(NONDETERMINISTIC_MESSAGE)
    logits_in_other_batches = torch.empty_like(logits)
    for index, row in enumerate(probe):
        batch = 1 - probe / 3
        batch[index] = row
        logits_in_other_batches[index] = _compute_checked_logits(model, batch)[index]
    if not are_logits_close(logits_in_other_batches, logits):
        is_repeatable = all(are_logits_close(_compute_checked_logits(model, probe), logits) for _ in range(10))
        raise PaperlibError(BATCH_DEPENDENT_MESSAGE if is_repeatable else NONDETERMINISTIC_MESSAGE)
    return logits


def _compute_checked_logits(model: nn.Module, batch: Tensor) -> Tensor:
    shape = tuple(batch.shape[1:])
    try:
        logits = compute_logits(model, batch.clone())
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        hint = " For a single image, add a batch axis: image[None]." if len(shape) == 2 else ""
        raise PaperlibError(f"the model fails on inputs of shape {shape}: {get_first_line(error)}{hint}") from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(batch) or logits.shape[1] < 2:
        actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise PaperlibError(
            f"the model must return [batch, classes ≥ 2], but for {len(batch)} inputs of shape {shape} it gave {actual}"
        )
    if logits.is_complex():
        raise PaperlibError("the model must return real logits, but it gave complex ones")
    return logits.clone()
