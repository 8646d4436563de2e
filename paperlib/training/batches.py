"""Training batches that are read one at a time. Each batch is a function of the seed and the step."""

import copy
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing, contextmanager
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from paperlib.data.labeled_data import ArrayData, Batch, IndexedData, LabeledData, LoaderData
from paperlib.errors import PaperlibError
from paperlib.storage.hashing import hash_arrays
from paperlib.training.generators import isolate_generators, seed_generators
from paperlib.utils.progress import print_notice
from paperlib.utils.rng import Purpose, create_rng

# Keys of the random substreams of training. They determine stored weights and must not change.
PERMUTATION_STREAM = 0
STEP_STREAM = 1
LOADING_STREAM = 2
SAMPLER_STREAM = 3
_PREFETCH_VALUE_COUNT = 2**18  # 1 MB of float32.
_CPU = torch.device("cpu")


def create_permutation(seed: int, epoch: int, image_count: int) -> np.ndarray:
    """Return the order of the images in `epoch`."""
    return create_rng(seed, Purpose.TRAINING, PERMUTATION_STREAM, epoch).permutation(image_count)


class BatchStream(ABC):
    """The batches of every step. Loading one seeds the global generators, which the caller must isolate."""

    steps_per_epoch: int

    def __init__(self, batch_size: int, seed: int) -> None:
        self.batch_size = batch_size
        self.seed = seed

    @abstractmethod
    def load_batch(self, step_index: int) -> Batch:
        """Return the images and labels of a step."""

    @abstractmethod
    def close(self) -> None:
        """Release what the current epoch holds, such as worker processes. A later `load_batch` still works."""

    @abstractmethod
    def _iterate_first_pass(self) -> Iterator[Batch]: ...

    def hash_contents(self) -> str:
        """Hash one seeded pass over the data, without keeping it in memory.

        If the seed does not determine the first batch, only the image shape and the class sizes are hashed.
        """
        with isolate_generators(_CPU), closing(self):
            first_hashes = {_hash_batch(next(self._iterate_first_pass())) for _ in range(2)}
            if len(first_hashes) == 1:
                return hashlib.sha256("".join(map(_hash_batch, self._iterate_first_pass())).encode()).hexdigest()[:16]
            print_notice(
                "train_data draws from a generator that seed does not control, so a resumed run will not give the "
                "same weights, and the checkpoint records only the image shape and the labels."
            )
            labels = torch.cat([labels for _, labels in self._iterate_first_pass()])
            shape = next(self._iterate_first_pass())[0].shape[1:]
            return hash_arrays({"class_sizes": labels.bincount().cpu().numpy(), "shape": np.array(shape)})

    def _seed_loading(self, step_index: int) -> None:
        seed_generators(int(create_rng(self.seed, Purpose.TRAINING, LOADING_STREAM, step_index).integers(2**32)), _CPU)


class ShuffledBatches(BatchStream):
    """Full batches of data with random access, in a new order in each epoch."""

    def __init__(self, data: IndexedData, batch_size: int, seed: int) -> None:
        super().__init__(batch_size, seed)
        self.data = data
        self.steps_per_epoch = max(1, data.image_count // batch_size)
        self._epoch: int | None = None  # The epoch that `_permutation` belongs to.
        self._prefetched: dict[int, Batch] = {}  # By index within that epoch.
        self._prefetch_count = 1
        if isinstance(data, ArrayData):  # One read of several small batches amortizes its indexing and checks.
            self._prefetch_count = max(1, _PREFETCH_VALUE_COUNT // (batch_size * math.prod(data.images.shape[1:])))

    def load_batch(self, step_index: int) -> Batch:
        epoch, batch_index = divmod(step_index, self.steps_per_epoch)
        if epoch != self._epoch:
            permutation = create_permutation(self.seed, epoch, self.data.image_count)
            self._permutation = permutation[: self.steps_per_epoch * self.batch_size]
            self._epoch = epoch
            self._prefetched = {}
        if batch_index not in self._prefetched:
            if not isinstance(self.data, ArrayData):  # A data set's transforms may be random.
                self._seed_loading(step_index)
            rows = self._permutation[batch_index * self.batch_size :][: self._prefetch_count * self.batch_size]
            images, labels = self.data.load_batch(rows)
            batches = zip(images.split(self.batch_size), labels.split(self.batch_size), strict=True)
            self._prefetched = dict(enumerate(batches, batch_index))
        return self._prefetched.pop(batch_index)

    def close(self) -> None:
        self._epoch = None
        self._prefetched = {}

    def _iterate_first_pass(self) -> Iterator[Batch]:
        self._seed_loading(0)
        return self.data.iterate_batches(self.batch_size)


class SequentialBatches(BatchStream):
    """The batches of a DataLoader or an iterable data set, in its own order. Each epoch is one pass."""

    def __init__(self, data: LabeledData, batch_size: int, seed: int) -> None:
        super().__init__(batch_size, seed)
        self.data = data
        self._iterator: Iterator[Batch] = iter(())
        self._next_step: int | None = None
        self.steps_per_epoch = self._count_batches()

    def load_batch(self, step_index: int) -> Batch:
        epoch, batch_index = divmod(step_index, self.steps_per_epoch)
        if batch_index == 0 or step_index != self._next_step:
            self.close()
            # After a resume within an epoch, the earlier batches are loaded again and dropped.
            self._iterator = islice(self._iterate_epoch(epoch, self.steps_per_epoch), batch_index, None)
        batch = next(self._iterator, None)
        is_last = batch_index == self.steps_per_epoch - 1
        if batch is None or (is_last and next(self._iterator, None) is not None):
            raise PaperlibError(
                f"{self.data.name} must yield {self.steps_per_epoch:,} batches in every epoch, "
                f"got {'fewer' if batch is None else 'more'} in epoch {epoch + 1}"
            )
        self._next_step = step_index + 1
        return batch

    def close(self) -> None:
        self._iterator = iter(())
        self._next_step = None

    def _iterate_first_pass(self) -> Iterator[Batch]:
        return self._iterate_epoch(0, 0)

    def _iterate_epoch(self, epoch: int, steps_per_epoch: int) -> Iterator[Batch]:
        """Yield one pass, and seed the global generators before each batch: a step reseeds them in between."""
        step_index = epoch * steps_per_epoch
        sampler_seed = int(create_rng(self.seed, Purpose.TRAINING, SAMPLER_STREAM, epoch).integers(2**32))
        with seed_loader(self.data, sampler_seed) as data:
            self._seed_loading(step_index)
            for batch in data.iterate_batches(self.batch_size):
                yield batch
                step_index += 1
                self._seed_loading(step_index)

    def _count_batches(self) -> int:
        """Return the length of a loader if that is exact, or else count the batches of one pass."""
        if isinstance(self.data, LoaderData):
            loader = self.data.loader
            if isinstance(loader, Iterator):
                raise PaperlibError(
                    f"{self.data.name} must be iterable once per epoch, got a {type(loader).__name__}: "
                    "pass the DataLoader itself, or a list of batches"
                )
            if batch_count := _get_exact_length(loader):
                return batch_count
        with isolate_generators(_CPU):
            return sum(1 for _ in self._iterate_first_pass())


def create_batch_stream(data: LabeledData, batch_size: int, seed: int) -> BatchStream:
    """Return the stream that suits `data`. A loader keeps its own batch size and order."""
    if isinstance(data, IndexedData):
        return ShuffledBatches(data, batch_size, seed)
    return SequentialBatches(data, batch_size, seed)


@contextmanager
def seed_loader(data: LabeledData, seed: int) -> Iterator[LabeledData]:
    """Yield `data` with no state from earlier passes, if it is a DataLoader. Restore its generators on exit."""
    if not (isinstance(data, LoaderData) and isinstance(data.loader, DataLoader)):
        yield data
        return
    loader = copy.copy(data.loader)
    loader._iterator = None  # Persistent workers would carry their random state from one epoch to the next.
    owners = [loader, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    candidates = [getattr(owner, "generator", None) for owner in owners]
    states = {generator: generator.get_state() for generator in candidates if isinstance(generator, torch.Generator)}
    try:
        for index, generator in enumerate(states):
            generator.manual_seed(seed + index)
        yield LoaderData(loader, data.name, data.check_range)
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def _get_exact_length(loader: Iterable[object]) -> int | None:
    if isinstance(loader, DataLoader):
        # Over an iterable data set, the length is only an estimate: each worker may end with a partial batch.
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if isinstance(loader.dataset, IterableDataset) or not isinstance(sampler, Sized):
            return None
    return len(loader) if isinstance(loader, Sized) else None


def _hash_batch(batch: Batch) -> str:
    images, labels = batch
    return hash_arrays({"images": images.detach().float().cpu().numpy(), "labels": labels.cpu().numpy()})
