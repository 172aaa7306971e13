"""Compiles one kernel into a file: its code, then a line with its arguments' names. `library` runs this."""

import ctypes
import inspect
import os
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import llvmlite.binding as llvm
import numba

from benchlib.native.kernels.call import argument_names, entry_of
from benchlib.native.kernels.library import FILL, target_machine
from benchlib.native.kernels.simd import kernel


def machine_code(function: Callable[..., int]) -> bytes:
    """Returns an object file with a function of whole numbers, which is called `entry` in it."""
    compiled, signature = kernel(function), (numba.int64,) * len(inspect.signature(function).parameters)
    compiled.compile(signature)
    module = llvm.parse_assembly(compiled.inspect_llvm(signature))
    module.get_function(compiled.overloads[signature].fndesc.mangled_name).name = "entry"
    called = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    # LLVM aborts the process that loads code with a function it cannot find, such as one of Numba's own.
    if missing := [name for name in called if os.name == "posix" and not hasattr(ctypes.CDLL(None), name)]:
        raise RuntimeError(f"the kernels call functions that the C library lacks: {', '.join(missing)}")
    return bytes(target_machine().emit_object(module))


def built(name: str) -> bytes:
    module = import_module(f"benchlib.native.kernels.{name}")
    if name == FILL:
        return machine_code(module.fill) + b"\n"
    return machine_code(entry_of(module.run)) + b"\n" + " ".join(argument_names(module.run)).encode()


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(built(sys.argv[1]))
