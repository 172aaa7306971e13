"""Opening HDF5 files safely in any process, with errors that name the cause."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import h5py

from benchlib.base.errors import BenchlibError
from benchlib.data.limits import MOST_NESTING, check_sample_count
from benchlib.data.local_files import FileVersions, open_bytes
from benchlib.data.packing import ATTRIBUTES, Packing
from benchlib.data.remote.path import is_remote

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns HDF5's errors into ours."""
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BenchlibError(
            f"Cannot read {what}: {os.strerror(error.errno or 0)}. Check the path."
        ) from error
    except (OSError, RuntimeError, KeyError) as error:
        busy = "lock" in str(error).split("(", 1)[-1].split(",")[0] or "already open for" in str(error)
        fix = (
            "A writer has it open: wait for that to finish, or use mode='swmr' if it writes in SWMR mode."
            if busy
            else "It is damaged, incomplete or not HDF5: write it again."
        )
        raise BenchlibError(f"Cannot read {what}: {error}. {fix}") from error


def is_hdf5(path: Path) -> bool:
    if not is_remote(path):
        return h5py.is_hdf5(path)
    with open_bytes(path) as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def _refuse_other_files(file: h5py.File, path: Path) -> None:
    """Refuses a remote file whose data lies in other files.

    HDF5 would look for them in the remote file itself, or on local disk.
    """

    def leads_elsewhere(name: str, link: Any) -> str | None:
        item = file.get(name) if isinstance(link, h5py.HardLink) else None
        apart = isinstance(item, h5py.Dataset) and (item.is_virtual or item.external)
        return name if apart or isinstance(link, h5py.ExternalLink) else None

    if name := file.visititems_links(leads_elsewhere):
        raise BenchlibError(f"{name} in {path} lies in other files, which a URL cannot reach. Download them.")


class Handle:
    """A file that opens on first use in each process, since h5py's handles survive no fork or pickling."""

    def __init__(self, path: Path, swmr: bool = False, chunk_cache: tuple[int, int] = (0, 0)) -> None:
        """Opens nothing yet.

        `chunk_cache` is a number of chunks and their bytes. With a cache, HDF5 reads whole chunks.
        """
        if swmr and is_remote(path):
            raise BenchlibError(f"mode='swmr' follows a file on this machine, and {path} is none.")
        self.path, self.swmr, self.chunk_cache = path, swmr, chunk_cache
        self._file: h5py.File | None = None
        self._datasets: dict[str, h5py.Dataset] = {}
        self._pid, self._versions = os.getpid(), FileVersions(path, grows=swmr)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None, "_datasets": {}}

    def watch(self, files: Iterable[Path]) -> None:
        """Also watches these other files, which hold some of its data."""
        self._versions.watch(files)

    def check_unchanged(self) -> None:
        """Raises if the file has changed.

        HDF5 reads what a file lacks as zeros, and never looks whether it is still the same.
        """
        self._versions.check()

    @property
    def file(self) -> h5py.File:
        if self._pid != os.getpid():
            self.close()
        if self._file is None:
            access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
            access.set_sieve_buf_size(0)  # or the smallest read fetches 64 kB; h5py.File has no such option
            chunks, size = self.chunk_cache
            access.set_cache(0, 10 * chunks + 521, size, 0.75)
            flags = h5py.h5f.ACC_RDONLY | (h5py.h5f.ACC_SWMR_READ if self.swmr else 0)
            try:
                with reading(self.path):
                    if is_remote(self.path):
                        access.set_fileobj_driver(h5py.h5fd.fileobj_driver, open_bytes(self.path))
                    file = h5py.File(h5py.h5f.open(os.fsencode(str(self.path)), flags, access))
                    if is_remote(self.path):
                        _refuse_other_files(file, self.path)
            finally:
                self._versions.check(opening=True)
            self._file = file
        return self._file

    def __getitem__(self, name: str) -> h5py.Dataset:
        file = self.file
        if name not in self._datasets:  # a dataset's chunk cache lasts only while it is open
            self._datasets[name] = file[name]
            check_filters(self._datasets[name], self.path)
        return self._datasets[name]

    def close(self) -> None:
        file, self._file, self._datasets, self._pid = self._file, None, {}, os.getpid()
        if file is not None:
            file.close()


@contextmanager
def open_file(path: Path) -> Iterator[h5py.File]:
    with closing(Handle(path)) as handle:
        yield handle.file


@contextmanager
def create(path: Path, **options: Any) -> Iterator[h5py.File]:
    # Nobody else knows this name, and forked workers would inherit a lock. Without a chunk cache, a full
    # disk shows in the write that meets it, and not later in a destructor that cannot raise.
    file = h5py.File(path, "w", locking=False, rdcc_nbytes=0, **options)
    try:
        yield file
    except BaseException:
        with suppress(Exception):
            file.close()
        raise
    try:
        file.close()
    except RuntimeError as error:
        raise OSError(str(error)) from error


def names_of(argument: str, given: object) -> list[str]:
    names: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise BenchlibError(f"{argument}={given!r} is not valid. Give a dataset's name, or a list of names.")
    return names


def find_dataset(file: h5py.File, argument: str, name: str) -> h5py.Dataset:
    dataset = file.get(name)
    if not isinstance(dataset, h5py.Dataset):
        listed = ", ".join(datasets_in(file)) or "none"
        raise BenchlibError(
            f"{argument}={name!r} is not a dataset in {file.filename}. Choices: {listed}.{broken_links(file)}"
        )
    check_sample_count(len(dataset) if dataset.shape else 0, f"{name} in {file.filename}")
    return dataset


def check_depth(path: str, group: h5py.Group) -> None:
    if path.count("/") > MOST_NESTING:
        raise BenchlibError(
            f"{group.file.filename} has groups that are nested over {MOST_NESTING} deep. Flatten it."
        )


def _members(group: h5py.Group, prefix: str, seen: set[object]) -> Iterator[tuple[str, Any]]:
    """Yields each object once, under its path from `group`.

    A link stands for an object that it fails to reach.
    """
    links = {name: group.get(name, getlink=True) for name in group}
    for name in sorted(links, key=lambda name: not isinstance(links[name], h5py.HardLink)):
        item = group.get(name)
        if item is None:
            yield f"{prefix}{name}", links[name]
        elif item.id not in seen:
            seen.add(item.id)
            yield f"{prefix}{name}", item
            if isinstance(item, h5py.Group):
                check_depth(f"{prefix}{name}", item)
                yield from _members(item, f"{prefix}{name}/", seen)


def datasets_in(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Returns a file's datasets by path. Behind an external link, a dataset's own `name` is another."""
    return {path: item for path, item in _members(file, "", {file["/"].id}) if isinstance(item, h5py.Dataset)}


def broken_links(file: h5py.File) -> str:
    """Sentences to add to an error."""
    return "".join(
        f" {path} is a link to {link.path} in {link.filename}, which cannot be opened."
        for path, link in _members(file, "", {file["/"].id})
        if isinstance(link, h5py.ExternalLink)
    )


def packing_attributes(dataset: h5py.Dataset) -> dict[str, Any]:
    found = {name: dataset.attrs[name] for name in ATTRIBUTES if name in dataset.attrs}
    if "_NCProperties" in dataset.file.attrs and dataset.dtype.itemsize > 1 and dataset.fillvalue:
        found.setdefault("_FillValue", dataset.fillvalue)  # netCDF's default for the type
    return found


def packing_of(dataset: h5py.Dataset) -> Packing:
    return Packing.of(packing_attributes(dataset), dataset.dtype)


def filters_of(dataset: h5py.Dataset) -> list[tuple[int, tuple[int, ...], str]]:
    """Returns each filter's id, parameters and name."""
    plist = dataset.id.get_create_plist()
    filters = map(plist.get_filter, range(plist.get_nfilters()))
    return [(code, values, name.decode(errors="replace")) for code, _, values, name in filters]


def check_filters(dataset: h5py.Dataset, path: Path) -> None:
    """Refuses a dataset whose codec is missing.

    Also registers LZ4, Zstd and Blosc in this process, if the dataset may need them.
    """
    if dataset.is_virtual or not all(h5py.h5z.filter_avail(code) for code, _, _ in filters_of(dataset)):
        import_module("hdf5plugin")
    for code, _, name in filters_of(dataset):
        if not h5py.h5z.filter_avail(code):
            raise BenchlibError(
                f"{dataset.name} in {path} needs HDF5 filter {code} ({name or 'unnamed'}), which is not "
                "installed. Point HDF5_PLUGIN_PATH at its plugin."
            )
