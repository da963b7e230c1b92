"""Runs each kernel that Triton has compiled and launched from its source, in the interpreter."""

import ctypes
import threading

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from tests.stand_in.controls import library

# The interpreter's state is global, and a CPU engine runs vLLM's kernels in it too.
_lock = threading.RLock()
_launch = threading.local()
_compiled = {}  # by the build's hash
_loaded = {}  # by the driver's handle


def install():
    triton.knobs.compilation.listener = _on_compile
    triton.knobs.runtime.kernel_load_end_hook.add(_on_load)
    library().stand_in_set_interpreter(_interpret)
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, execute = (
        builder.create_masked_load,
        builder.create_masked_store,
        executor.__call__,
    )

    def checked_load(self, pointers, mask, *rest):
        return load(self, _reach(pointers, mask), mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        return store(self, _reach(pointers, mask), value, mask, *rest)

    def execute_alone(*arguments, **options):
        with _lock:
            return execute(*arguments, **options)

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    executor.__call__ = execute_alone
    # Triton's own functions, such as `tl.sum`, were made for the compiler.
    triton.JITFunction.__call__ = _call_interpreted


def _call_interpreted(function, *arguments, **options):
    scope = interpreter._patch_lang(function.fn)
    try:
        return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **options)
    finally:
        scope.restore()


def _on_compile(src, metadata, **_):
    _compiled[metadata["hash"]] = src


def _on_load(module, function, name, metadata_group, build):
    source = _loaded[function] = _compiled[build]
    sizes = [4 if kind == "i32" else 8 for kind in source.signature.values() if kind != "constexpr"]
    library().stand_in_describe_kernel(function, (ctypes.c_int * len(sizes))(*sizes), len(sizes))


@ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint, ctypes.POINTER(ctypes.c_uint64)
)
def _interpret(function, gpu, programs, words):
    source, arguments, taken = _loaded[function], [], 0
    for position, kind in enumerate(source.signature.values()):
        if kind == "constexpr":
            arguments.append(source.constants[position,])
        else:
            arguments.append(_scalar(words[taken], kind))
            taken += 1
    _launch.gpu = gpu
    try:
        interpreter.InterpretedFunction(source.fn.fn)[programs,](*arguments)
    except Exception as error:
        library().stand_in_fault(repr(error).encode())


def _scalar(word, kind):
    data = np.array([word], np.uint64).astype(np.int32 if kind == "i32" else np.uint64)
    kind = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(data, kind), kind)


def _reach(pointers, mask):
    """Where the bytes really are. Raises unless they lie in one range that the GPU can reach."""
    if not hasattr(_launch, "gpu") or not (used := pointers.data[mask.data.astype(bool)]).size:
        return pointers
    first, last = int(used.min()), int(used.max())
    if used.size > 1 and first % 16:
        raise MemoryError("a vector is not on the 16-byte grid that the compiler was promised")
    size = last - first + pointers.get_element_ty().primitive_bitwidth // 8
    if not (found := library().stand_in_reach(first, size, _launch.gpu)):
        raise MemoryError("illegal address")
    return interpreter.TensorHandle(
        pointers.data + np.uint64((found - first) % 2**64), pointers.dtype
    )
