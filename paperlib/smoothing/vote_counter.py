"""Monte Carlo sampling of the base classifier: count its predictions (votes) on noisy inputs.

All inputs share the same noise samples (common random numbers), which `noise_stream` regenerates from the seed.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from paperlib.inference.devices import copy_to_device, get_widest_dtype
from paperlib.inference.evaluator import Evaluator
from paperlib.smoothing.noise import Noise
from paperlib.smoothing.noise_stream import NoiseStream, get_block_size
from paperlib.utils.rng import Purpose
from paperlib.utils.typing import IntArray

STEP_SECONDS = 2.0  # The target duration of one stride, and so of the interval between progress updates.


class VoteCounter:
    """A `VoteSource` that evaluates a network. Its memory use is independent of the number of samples.

    Args:
        evaluator: The base classifier.
        inputs: The clean inputs [inputs, ...], in float32 or float64.
        seed: The seed of the noise streams.
        batch_size: The number of noisy inputs per forward pass, or None to tune it by timing.
    """

    def __init__(self, evaluator: Evaluator, inputs: Tensor, seed: int, batch_size: int | None = None) -> None:
        self.evaluator = evaluator
        self.inputs = inputs
        self.seed = seed
        dim = inputs.shape[1:].numel()
        self.block_size = get_block_size(dim)
        # Large enough to amortize noise generation, and small enough that results arrive steadily.
        self.group_size = 1000 if evaluator.device.type == "cuda" else 100
        # Noise is added in at least float32, and only the sum is rounded to the model's precision.
        self.dtype = get_widest_dtype(evaluator.device, torch.promote_types(inputs.dtype, evaluator.dtype))
        self.tuner = evaluator.get_tuner(dim * self.dtype.itemsize, batch_size)

    def get_stride(self, row_count: int) -> int:
        """Return the samples per input, in whole blocks, that take about `STEP_SECONDS` for `row_count` inputs."""
        evaluation_count = max(STEP_SECONDS * self.tuner.rate, 4 * self.tuner.size)  # At least four full batches.
        return self.block_size * math.ceil(evaluation_count / row_count / self.block_size)

    def count_votes(self, noise: Noise, purpose: Purpose, rows: IntArray, start: int, stop: int) -> IntArray:
        """Return counts [rows, classes] for samples [`start`, `stop`) of the stream of `noise` and `purpose`."""
        evaluator = self.evaluator
        # int32 suffices since no count exceeds 10⁹, and some devices cannot add 64-bit integers.
        counts = torch.zeros(len(rows) * evaluator.class_count, dtype=torch.int32, device=evaluator.device)
        inputs = self._copy_to_device(self.inputs[torch.from_numpy(rows)])
        stream = NoiseStream(noise, self.seed, purpose, tuple(self.inputs.shape[1:]), evaluator.device)
        noise_blocks = map(self._copy_to_device, stream.generate_blocks(start, stop))
        for batch, input_indices in self._generate_noisy_batches(inputs, noise_blocks):
            labels = self.tuner.run(evaluator.predict_labels, batch)
            flat_indices = input_indices * evaluator.class_count + labels
            # Unlike bincount, index_add_ does not synchronize with the GPU.
            counts.index_add_(0, flat_indices, counts.new_ones(len(flat_indices)))
        evaluator.check_outputs_finite()
        return counts.view(len(rows), -1).cpu().long().numpy()

    def _generate_noisy_batches(
        self, inputs: Tensor, noise_blocks: Iterator[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the sum of every input and every noise sample, in batches, with the input index of each sum.

        A batch may span several inputs and blocks, so that every batch but the last is full.
        """
        all_indices = torch.arange(len(inputs), device=inputs.device)
        batch_offset = 0
        for block in noise_blocks:
            pair_index = 0  # Enumerates the (input, sample) pairs of this block, input by input.
            while pair_index < len(inputs) * len(block):
                if batch_offset == 0:
                    batch, input_indices = self._allocate_batch()
                input_index, sample_index = divmod(pair_index, len(block))
                free_count = len(batch) - batch_offset
                sample_count = min(len(block) - sample_index, free_count)
                input_count = 1
                if sample_count == len(block):
                    # Inputs that use the whole block share one addition, which saves GPU kernel launches.
                    input_count = min(free_count // sample_count, len(inputs) - input_index)

                rows = slice(input_index, input_index + input_count)
                samples = block[sample_index : sample_index + sample_count]
                target = slice(batch_offset, batch_offset + input_count * sample_count)
                torch.add(samples, inputs[rows, None], out=batch[target].unflatten(0, (input_count, sample_count)))
                input_indices[target].view(input_count, sample_count).copy_(all_indices[rows, None])

                pair_index += input_count * sample_count
                batch_offset = target.stop
                if batch_offset == len(batch):
                    yield batch, input_indices
                    batch_offset = 0
        if batch_offset:
            yield batch[:batch_offset], input_indices[:batch_offset]

    def _allocate_batch(self) -> tuple[Tensor, Tensor]:
        """Return an uninitialized batch of the tuner's current size, and a vector for its input indices."""
        device = self.evaluator.device
        shape = (self.tuner.size, *self.inputs.shape[1:])
        batch = torch.empty(shape, dtype=self.dtype, device=device, memory_format=self.evaluator.layout)
        return batch, torch.empty(len(batch), dtype=torch.long, device=device)

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        tensor = copy_to_device(tensor.to(self.dtype), self.evaluator.device)
        return tensor.contiguous(memory_format=self.evaluator.layout)
