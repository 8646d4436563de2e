import gc
import tracemalloc

import pytest
import torch
from torch import nn

from paperlib import Gaussian, Smoothed
from paperlib.models import storage_copies
from paperlib.models.storage_copies import copy_storage, copy_to_host


def test_copy_storage_is_shared_until_the_contents_change():
    tensor = torch.zeros(4)
    first = copy_storage(tensor.untyped_storage())
    assert copy_storage(tensor.untyped_storage()) is first
    tensor.numpy()[1] = 1
    assert copy_storage(tensor.untyped_storage()) == tensor.numpy().tobytes()
    assert first == bytes(16)


def test_copy_storage_is_freed_with_its_last_user():
    tensor = torch.zeros(4)
    copy_storage(tensor.untyped_storage())
    assert tensor.data_ptr() not in storage_copies._copies_by_address


@pytest.mark.parametrize(
    "make_tensor",
    [
        lambda: torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        lambda: torch.rand(3, 4).bfloat16().T,
        lambda: torch.rand(6)[2:],
        lambda: torch.rand(6)[4:].expand(3, 2),  # It has as many bytes as its storage, and an offset.
        lambda: torch.rand(3, dtype=torch.cfloat).conj(),
        lambda: torch.tensor(True),
        lambda: torch.empty(0, 3),
        lambda: nn.Parameter(torch.rand(3)),
    ],
)
def test_copy_to_host_keeps_the_values_after_a_write(make_tensor):
    tensor = make_tensor()
    expected = tensor.detach().clone()
    values = copy_to_host(tensor)
    tensor.untyped_storage().fill_(0)
    torch.testing.assert_close(values, expected, rtol=0, atol=0)


def test_prepared_model_holds_one_copy_of_the_weights():
    Smoothed(nn.Linear(2, 2), Gaussian(1)).predict(torch.zeros(1, 2), n=10)  # Its imports would be counted.
    model = nn.Linear(1024, 1024)
    classifier = Smoothed(model, Gaussian(1))
    tracemalloc.start()
    try:
        classifier.predict(torch.zeros(1, 1024), n=10)
        gc.collect()
        byte_count, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 <= byte_count / model.weight.nbytes < 1.5
