"""Gets the kernels as machine code. Each is compiled once for each kind of processor and kept.

Numba runs only in the process that compiles. Importing it here would add half a second and 60 MB to every
training process, and FFCV changes its settings.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.base.limits import usable_cores
from benchlib.base.progress import Bar
from benchlib.base.system import environment_for_children

FILL = "batch"  # the kernel that Python calls. It calls the others, which are in `steps`
_FILL_ARGUMENTS = 11
_IMPORT = re.compile(r"^from (benchlib[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_HERE = Path(__file__).parent
_COMPILING = "Compiling the native loader, which takes a minute the first time"
_MOST_COMPILERS = 4  # at a time, since each takes some hundred MB
_DIGEST_BYTES = 32
_OBJECT_FILE_STARTS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\x64\x86")  # ELF, Mach-O, COFF


def processor() -> tuple[str, str]:
    """Returns the processor's name and features. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose others."""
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


class Kernel(NamedTuple):
    """A compiled function in this process."""

    address: int
    arguments: list[str]  # of a step


def _compile(name: str) -> bytes:
    environment = {k: v for k, v in environment_for_children().items() if k != "NUMBA_DISABLE_JIT"}
    environment["NUMBA_CPU_NAME"], environment["NUMBA_CPU_FEATURES"] = processor()
    # Through a file, since anything that runs at the interpreter's start may print.
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "kernel")
        command = [sys.executable, "-P", "-m", "benchlib.native.kernels.build", name, str(code)]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=environment)
        if not done.returncode:
            return code.read_bytes()
    cause = done.stderr.decode(errors="replace").strip()[-1000:]
    raise BenchlibError(
        f"The native backend does not compile here. Use backend='pytorch'. The cause:\n{cause}"
    )


@cache
def _source(module: str) -> str:
    """Returns a module's text, or nothing for a name that is no module."""
    path = _HERE.parents[2].joinpath(*module.split(".")).with_suffix(".py")
    return path.read_text("utf-8") if path.is_file() else ""


def modules_of(name: str) -> list[str]:
    """Returns the modules whose text decides a kernel's code: its own, and those that these import."""
    found = [f"{__package__}.{module}" for module in (name, "build")]
    for module in found:
        for package, names in _IMPORT.findall(
            _source(module) if module.startswith(f"{__package__}.") else ""
        ):
            imported = [package, *(f"{package}.{one}" for one in re.findall(r"\w+", names))]
            found += [one for one in imported if one not in (*found, __name__) and _source(one)]
    return found


@cache
def _toolchain() -> tuple[object, ...]:
    return processor(), llvm.get_process_triple(), metadata.version("numba"), metadata.version("llvmlite")


def _path_in(folder: Path, name: str) -> Path:
    key = digest(_toolchain(), *map(_source, modules_of(name)))
    return folder / f"{name.rpartition('.')[2]}-{key}.bin"


def _kept_in(folder: Path, name: str) -> bytes:
    def build(dest: Path) -> None:
        built = _compile(name)
        dest.write_bytes(hashlib.sha256(built).digest() + built)

    for _ in range(2):
        data = derived(path := _path_in(folder, name), build).path.read_bytes()
        built = data[_DIGEST_BYTES:]
        if hashlib.sha256(built).digest() == data[:_DIGEST_BYTES] and built.startswith(_OBJECT_FILE_STARTS):
            return built
        path.unlink(missing_ok=True)  # LLVM would crash on it
    raise BenchlibError(f"{folder} does not keep what is written to it.")


def _built(name: str) -> bytes:
    """Returns what `build` wrote for a kernel. A folder that is read-only or full only costs time."""
    for folder in (lambda: _HERE / "__pycache__", lambda: cache_dir("kernels")):
        with suppress(OSError, BenchlibError):
            return _kept_in(folder(), name)
    return _compile(name)


@cache
def _all_built() -> dict[str, bytes]:
    """Returns `_built` for every kernel. Those that are missing are compiled on all cores."""
    names = [FILL, *(f"steps.{path.stem}" for path in sorted(_HERE.glob("steps/[a-z]*.py")))]
    with ThreadPoolExecutor(min(usable_cores(), _MOST_COMPILERS)) as threads:
        tasks = [threads.submit(_built, name) for name in names]
        if wait(tasks, 1).not_done:
            with Bar(_COMPILING, None, " s", bar_format="{desc}: {elapsed}", miniters=0) as bar:
                while wait(tasks, 1).not_done:
                    bar.update(0)
    return {name: task.result() for name, task in zip(names, tasks, strict=True)}


@cache
def compiled(name: str) -> Kernel:
    """Returns a kernel, by the name of its module in this package."""
    code, _, arguments = _all_built()[name].rpartition(b"\n")
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address("entry")
    engine.detach()  # the code must stay for as long as any thread may run it
    return Kernel(address, arguments.decode().split())


@cache
def compiled_fill() -> Callable[..., int]:
    """Returns `batch.fill`. The GIL is released while it runs."""
    # As Numba calls its functions: where to put the result and an exception, then the arguments.
    kinds = (ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * _FILL_ARGUMENTS)
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *kinds)(compiled(FILL).address)

    def fill(*arguments: int) -> int:
        result, exception = ctypes.c_int64(), ctypes.c_void_p()
        if function(ctypes.byref(result), ctypes.byref(exception), *arguments):
            raise RuntimeError("a kernel raised an exception")
        return result.value

    return fill
