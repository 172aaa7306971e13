"""Compiles the kernels, and writes their machine code to the file that it is given. `library` runs this."""

import ctypes
import os
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numba

from benchlib.native.kernels.batch import fill
from benchlib.native.kernels.library import ARGUMENTS, target_machine
from benchlib.native.kernels.simd import kernel


def machine_code() -> bytes:
    machine, compiled, signature = target_machine(), kernel(fill), (numba.int64,) * ARGUMENTS
    compiled.compile(signature)
    module = llvm.parse_assembly(compiled.inspect_llvm(signature))
    module.get_function(compiled.overloads[signature].fndesc.mangled_name).name = "fill"
    called = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    # LLVM aborts the process that loads code with a function it cannot find, such as one of Numba's own.
    if missing := [name for name in called if os.name == "posix" and not hasattr(ctypes.CDLL(None), name)]:
        raise RuntimeError(f"the kernels call functions that the C library lacks: {', '.join(missing)}")
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(machine_code())
