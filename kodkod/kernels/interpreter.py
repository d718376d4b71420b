"""Makes Triton's interpreter (TRITON_INTERPRET=1) run every kernel as it ships."""

import dataclasses
import functools
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from kodkod.kernels import ptx_model

_NUMPY_TYPES = {"uint32": np.uint32, "int32": np.int32, "fp32": np.float32}


def install() -> None:
    interpreter._patch_lang_core = _also_patching(interpreter._patch_lang_core)
    # The overflow checks double the cost of integer arithmetic, and a debug build is needed to hear their result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # Triton patches the whole language again on every call of a device function, which takes a hundred times as long
    # as the call. Once for each launch is enough.
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    _remember_types()


def _remember_types() -> None:
    """Every operation works out its result's type afresh, which takes longer than its arithmetic. Triton's own code
    still does that, but once for each type."""
    make_block, make_tensor, numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks: dict[Any, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    numpy_types: dict[str, Any] = {}

    def block(self: Any, element: Any, shape: Any) -> None:
        if (key := (element.name, *(getattr(size, "value", size) for size in shape))) not in blocks:
            make_block(self, element, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_type_of(kind: Any) -> Any:
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_type_of


def _also_patching(patch: Any) -> Any:
    def patch_more(language: Any, scope: Any) -> None:
        patch(language, scope)
        interpreter._patch_builtin(tl.core, interpreter.interpreter_builder, scope)  # for Triton's own device functions
        patch(tl.core, scope)
        scope.set_attr(language, "inline_asm_elementwise", _inline_asm)
        # Triton 3.6 converts a one-element array with int(), which NumPy 2.4 refuses.
        scope.set_attr(language.tensor, "__index__", lambda self: self.handle.data.item())

    return patch_more


@functools.cache
def _block_type(kind: Any, shape: tuple[int, ...]) -> Any:
    return tl.block_type(kind, list(shape))


def _inline_asm(asm: Any, constraints: Any, args: Any, dtype: Any, is_pure: bool, pack: int) -> Any:
    given = [arg.handle.data for arg in args]
    threads = max(map(len, given))
    operands = [x if len(x) == threads else x.repeat(threads) for x in given]
    results = ptx_model.execute(getattr(asm, "value", asm), operands)
    several = isinstance(dtype, tuple)
    tensors = tuple(
        tl.tensor(interpreter.TensorHandle(result.view(_NUMPY_TYPES[kind.name]), kind), _block_type(kind, result.shape))
        for result, kind in zip(results, dtype if several else (dtype,), strict=True)
    )
    return tensors if several else tensors[0]
