"""Gets the kernels as machine code, which is compiled once for each kind of processor and kept.

Numba runs only in the process that compiles. Importing it here would add half a second and 60 MB to every
training process, and FFCV changes its settings.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import llvmlite.binding as llvm

from benchlib.base.cache import cache_dir, derived
from benchlib.base.errors import BenchlibError
from benchlib.base.progress import Bar
from benchlib.base.system import environment_for_children
from benchlib.data import extents
from benchlib.data.decoding import turbojpeg

ARGUMENTS = 11  # of `batch.fill`, all int64
_HERE = Path(__file__).parent
_COMPILING = "Compiling the native loader, which takes a minute the first time"
_DIGEST_BYTES = 32
_OBJECT_FILE_STARTS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\x64\x86")  # ELF, Mach-O, COFF


def processor() -> tuple[str, str]:
    """Its name and features. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose others, as they do for Numba."""
    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    features = ""
    with suppress(RuntimeError):  # LLVM cannot tell on every system
        features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    # With AVX-512 the kernels, and the JPEG decoding between them, were slower on a Xeon.
    features = (
        features.replace("+avx512", "-avx512").replace("+avx10", "-avx10").replace("+evex512", "-evex512")
    )
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        *processor(), opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def _compile() -> bytes:
    environment = {k: v for k, v in environment_for_children().items() if k != "NUMBA_DISABLE_JIT"}
    environment["NUMBA_CPU_NAME"], environment["NUMBA_CPU_FEATURES"] = processor()
    # Through a file, since anything that runs at the interpreter's start may print.
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "fill.o")
        command = [sys.executable, "-P", "-m", "benchlib.native.kernels.build", str(code)]
        with (
            ThreadPoolExecutor(1) as thread,
            Bar(_COMPILING, None, " s", bar_format="{desc}: {elapsed}", miniters=0) as bar,
        ):
            run = thread.submit(
                subprocess.run, command, capture_output=True, stdin=subprocess.DEVNULL, env=environment
            )
            while not wait([run], 1).done:
                bar.update(0)
        if not (done := run.result()).returncode:
            return code.read_bytes()
    cause = done.stderr.decode(errors="replace").strip()[-1000:]
    raise BenchlibError(
        f"The native backend does not compile here. Use backend='pytorch'. The cause:\n{cause}"
    )


def _kept_in(folder: Path) -> bytes:
    constants = Path(turbojpeg.__file__), Path(extents.__file__)
    sources = [path.read_bytes() for path in (*sorted(_HERE.rglob("*.py")), *constants)]
    versions = processor(), llvm.get_process_triple(), metadata.version("numba"), metadata.version("llvmlite")
    path = folder / f"fill-{hashlib.sha256(repr((sources, versions)).encode()).hexdigest()[:20]}.bin"

    def build(dest: Path) -> None:
        code = _compile()
        dest.write_bytes(hashlib.sha256(code).digest() + code)

    for _ in range(2):
        data = derived(path, build).path.read_bytes()
        code = data[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == data[:_DIGEST_BYTES] and code.startswith(_OBJECT_FILE_STARTS):
            return code
        path.unlink(missing_ok=True)  # LLVM would crash on it
    raise BenchlibError(f"{folder} does not keep what is written to it.")


def _machine_code() -> bytes:
    """A folder that is read-only or full only costs time."""
    for folder in (lambda: _HERE / "__pycache__", lambda: cache_dir("kernels")):
        with suppress(OSError, BenchlibError):
            return _kept_in(folder())
    return _compile()


@cache
def compiled_fill() -> Callable[..., int]:
    """`batch.fill`. The GIL is released while it runs."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_machine_code()))
    engine.finalize_object()
    address = engine.get_function_address("fill")
    engine.detach()  # the code must stay for as long as any thread may run it
    # As Numba calls its functions: where to put the result and an exception, then the arguments.
    kinds = (ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * ARGUMENTS)
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *kinds)(address)

    def fill(*arguments: int) -> int:
        result, exception = ctypes.c_int64(), ctypes.c_void_p()
        if function(ctypes.byref(result), ctypes.byref(exception), *arguments):
            raise RuntimeError("a kernel raised an exception")
        return result.value

    return fill
