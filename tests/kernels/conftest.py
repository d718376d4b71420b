import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from kodkod.kernels import ptx_model


def tensors_in(value):
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


@pytest.fixture(autouse=True)
def accesses_stay_inside_the_arguments(monkeypatch):
    """The interpreter reads and writes past a tensor's end without complaint, where a GPU might fault."""
    spans = []

    def check(addresses):
        inside = np.zeros(addresses.shape, bool)
        for start, end in spans:
            inside |= (addresses >= start) & (addresses < end)
        assert inside.all(), "access outside the kernel's tensors"

    def note_tensors(self, *args, **options):
        spans[:] = [extent(x) for x in tensors_in(args)]

    def before(owner, name, hook):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **options: (hook(*args, **options), original(*args, **options))[1]
        )

    builder = interpreter.InterpreterBuilder
    before(interpreter.InterpretedFunction, "run", note_tensors)
    before(builder, "create_masked_load", lambda _, pointers, mask, *rest: check(pointers.data[mask.data]))
    before(builder, "create_masked_store", lambda _, pointers, value, mask, *rest: check(pointers.data[mask.data]))
    before(builder, "create_atomic_rmw", lambda _, operation, pointers, *rest: check(pointers.data))
    before(ptx_model, "_memory", lambda addresses, words: (check(addresses), check(addresses + 4 * words - 1)))
