import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from kodkod.kernels import ptx_model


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
        flat = [item for arg in args for item in (arg if isinstance(arg, tuple) else (arg,))]
        spans[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in flat if isinstance(x, torch.Tensor)]

    def before(owner, name, hook):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **options: (hook(*args, **options), original(*args, **options))[1]
        )

    builder = interpreter.InterpreterBuilder
    before(interpreter.InterpretedFunction, "run", note_tensors)
    before(builder, "create_masked_load", lambda _, pointers, mask, *rest: check(pointers.data[mask.data]))
    before(builder, "create_masked_store", lambda _, pointers, value, mask, *rest: check(pointers.data[mask.data]))
    before(ptx_model, "_memory", lambda addresses, words: (check(addresses), check(addresses + 4 * words - 1)))
