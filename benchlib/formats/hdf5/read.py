"""Reading labelled images from HDF5, whoever wrote the file."""

import math
import posixpath
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from benchlib.errors import BenchlibError
from benchlib.formats.hdf5.chunks import Chunks
from benchlib.formats.hdf5.file import Handle, broken_links, check_filters, datasets_in, filters_of, reading
from benchlib.formats.hdf5.links import files_behind
from benchlib.formats.hdf5.packing import Packing
from benchlib.formats.storage import describe
from benchlib.formats.version import read_record
from benchlib.parallel import SharedArray
from benchlib.sources.decode import decode, from_array
from benchlib.sources.extents import Blocks, Extents, coding_of
from benchlib.sources.label_column import label_column
from benchlib.sources.local_files import changed
from benchlib.sources.samples import Samples, file_stamp
from benchlib.sources.targets import Targets, numbered_classes

MANY_ROWS = 8  # per chunk: from here on, a true shuffle of compressed data is too slow
_CHANNEL_COUNTS = (1, 3)


def _looks_like_images(dataset: h5py.Dataset) -> bool:
    return dataset.ndim in (3, 4) and dataset.dtype.kind in "uif"


def _looks_like_labels(dataset: h5py.Dataset) -> bool:
    return dataset.dtype.kind in "uib" and _is_column(dataset)


def _is_column(dataset: h5py.Dataset) -> bool:
    return dataset.ndim > 0 and dataset.shape[1:] in ((), (1,))


def _could_be_labels(dataset: h5py.Dataset) -> bool:
    return _is_column(dataset) and (
        dataset.dtype.kind in "uibf" or bool(h5py.check_string_dtype(dataset.dtype))
    )


class Hdf5Images(Samples):
    format = "hdf5"

    def __init__(
        self, path: Path, x: str | None = None, y: str | None = None, *, exif: bool = True, swmr: bool = False
    ) -> None:
        self.path = path
        self.handle, self.grows = Handle(path, swmr=swmr), swmr
        self.memory: SharedArray | None = None  # the image dataset, once `hold_in_memory` has read it
        with reading(path), closing(self):
            self._describe(self.handle.file, x, y)
            datasets = [] if swmr else [self.handle[self.x], self.handle[self.y]]
            self._files = list(dict.fromkeys([path, *chain(*map(files_behind, datasets))]))
        self.handle.watch(self._files)
        self.exif = exif and self.record.get("exif", True)
        self.disk_bytes = sum(file.stat().st_size for file in self._files)
        # A column that is not the usual guess is in the stamp, so that a copy with ids for labels is not
        # used.
        chosen = self.y if self._overruled else y
        self.stamp = f"{''.join(map(file_stamp, self._files))}{x}{chosen}{exif}"

    def _describe(self, file: h5py.File, x: str | None, y: str | None) -> None:
        ours = "benchlib" in file.attrs
        self.record = read_record(file.attrs["benchlib"], self.path) if ours else {}
        self.offsets: np.ndarray | None = None
        if self.record.get("encoding") == "jpeg" and x in (None, "jpeg", "/jpeg"):
            self.x, images, self.offsets = "/jpeg", file["jpeg"], file["offsets"][:]
            count, self.channels = len(self.offsets) - 1, self.record["channels"]
            if (np.diff(self.offsets) <= 0).any() or self.offsets[0] != 0 or self.offsets[-1] != len(images):
                raise BenchlibError(f"The offsets in {self.path} are damaged. Convert the source again.")
            self.reads = describe(self.record["size"], "jpeg")
            self.chunk_rows, self.filtered = 1, False
        else:
            self.x = self._find(file, "x", x, "images", _looks_like_images, "numbers in 3 or 4 dimensions")
            images = file[self.x]
            count = len(images)
            self._describe_pixels(images)
        check_filters(images, self.path)

        self._choose_labels(file, y, count)
        labels = file[self.y]
        check_filters(labels, self.path)
        if self.grows:  # the writer may be between the two
            count = min(count, len(labels))
        elif len(labels) != count:
            raise BenchlibError(
                f"In {self.path}, {self.x} has {count:,} images but {self.y} has {len(labels):,} "
                "labels. Choose datasets of one length with x= and y=."
            )
        if not count:
            raise BenchlibError(f"{self.x} in {self.path} holds no labelled images. Write some first.")
        self._read_labels(labels, count)

    def _choose_labels(self, file: h5py.File, y: str | None, count: int) -> None:
        datasets = datasets_in(file)
        # Floats and strings are more often something else, so they count only if named, or as a last resort.
        whole = y is None and any(map(_looks_like_labels, datasets.values()))
        suits = _looks_like_labels if whole else _could_be_labels
        guess = self._find(
            file, "y", y, "labels", suits, "numbers or names shaped (N,) or (N, 1)", rows=count
        )
        columns = {
            f"/{name}": d for name, d in datasets.items() if d.shape and len(d) == count and d.ndim < 3
        }
        others = {name: _could_be_labels(dataset) for name, dataset in columns.items() if name != guess}
        self.y = label_column(guess, self.handle[guess][:count], others, self.path) if whole else guess
        self._overruled = self.y != guess
        self.other_columns = tuple(name for name in columns if name != self.y)
        if y is None and (broken := broken_links(file)):
            warnings.warn(f"Taking {self.y} in {self.path} for the labels.{broken}", stacklevel=2)

    def _read_labels(self, labels: h5py.Dataset, count: int) -> None:
        if h5py.check_string_dtype(labels.dtype):
            names = labels.asstr("utf-8", "surrogateescape")[:count].reshape(-1)
            classes, numbers = np.unique(names, return_inverse=True)
            self.targets = Targets.of_classes(numbers, classes.tolist())
            return
        values = Packing.of(labels).unpack(labels[:count]).reshape(-1)
        if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.rint(values))).all():
            raise BenchlibError(
                f"The labels {self.y} in {self.path} are not whole numbers, or some are missing. Choose "
                "others with y=, or for a regression use load_regression."
            )
        self.targets = Targets.of_classes(values, [])
        named = self._class_names(self.handle.file[posixpath.dirname(self.y)])
        self.targets = Targets(self.labels, named or numbered_classes(self.labels, self.path))

    def _find(
        self,
        file: h5py.File,
        argument: str,
        given: str | None,
        role: str,
        suits: Callable[[h5py.Dataset], bool],
        wanted: str,
        rows: int | None = None,
    ) -> str:
        """The dataset's path."""
        if isinstance(given, str) and isinstance(file.get(given), h5py.Dataset) and suits(file[given]):
            return f"/{given.lstrip('/')}"
        datasets = datasets_in(file)
        candidates = {name: dataset for name, dataset in datasets.items() if suits(dataset)}
        if rows is not None:
            candidates = {name: d for name, d in candidates.items() if len(d) == rows} or candidates
        if given is None and len(candidates) == 1:
            return f"/{next(iter(candidates))}"
        if given is not None:
            problem = f"{argument}={given!r} is not a dataset of {role} ({wanted}) in {self.path}"
        elif candidates:
            problem = f"Several datasets in {self.path} could be the {role}"
        else:
            problem = f"No dataset in {self.path} holds {role} ({wanted})"
        listed = ", ".join(f"{name} {d.shape} {d.dtype}" for name, d in (candidates or datasets).items())
        fix = f"Choose with {argument}= from" if candidates else "It has"
        raise BenchlibError(f"{problem}. {fix}: {listed or 'no datasets'}.{broken_links(file)}")

    def _describe_pixels(self, images: h5py.Dataset) -> None:
        where = f"{self.x} in {self.path}"
        if "MATLAB_class" in images.attrs and "layout" not in images.attrs:
            raise BenchlibError(
                f"{where} is from MATLAB, which stores axes in reverse, which swaps height and width. "
                "Transpose it to NHWC or NCHW. If it is one of them already, set its attribute 'layout'."
            )
        if images.dtype != np.uint8:
            raise BenchlibError(
                f"{where} holds {images.dtype} pixels, whose range is unknown. Store them as uint8, 0 to 255."
            )
        self.row_shape: tuple[int, ...] = images.shape[1:]
        ends = {"nhw": 1} if images.ndim == 3 else {"nchw": images.shape[1], "nhwc": images.shape[3]}
        layouts = [layout for layout, channels in ends.items() if channels in _CHANNEL_COUNTS]
        if len(layouts) > 1:
            layouts = [
                name for name in layouts if name == images.attrs.get("layout", self.record.get("layout"))
            ]
        if len(layouts) != 1:
            raise BenchlibError(
                f"Cannot tell the channels of {where}, shaped {images.shape}. Store 1 or 3 channels as "
                "NCHW or NHWC, and if both fit, set the dataset's attribute 'layout' to 'nchw' or 'nhwc'."
            )
        self.layout, self.channels = layouts[0], ends[layouts[0]]
        sides = self.row_shape[1:] if self.layout == "nchw" else self.row_shape[:2]
        self.reads = describe(self.record.get("size") or max(sides), "raw")
        self.chunk_rows = images.chunks[0] if images.chunks else 1
        self.filtered = bool(filters_of(images))
        if self.filtered:
            # Room for the chunks that one image lies in, so that reading in order decompresses each once.
            pieces = math.prod(
                -(-side // part) for side, part in zip(self.row_shape, images.chunks[1:], strict=True)
            )
            self.handle.chunk_cache = pieces, pieces * math.prod(images.chunks)

    def _class_names(self, group: h5py.Group) -> list[str]:
        named = [
            item
            for place in dict.fromkeys((group, group.file["/"]))
            for name in place
            if "class" in name.lower() and isinstance(item := place.get(name), h5py.Dataset)
            if item.ndim == 1 and h5py.check_string_dtype(item.dtype)
        ]
        if not named:
            return []
        dataset = min(named, key=lambda item: posixpath.basename(item.name) != "classes")
        names = list(dataset.asstr("utf-8", "surrogateescape")[:])
        if self.labels.max() >= len(names) or len(set(names)) < len(names):
            warnings.warn(
                f"Ignoring {dataset.name} in {self.path}: it is not one name for each label from 0 to "
                f"{self.labels.max()}.",
                stacklevel=2,
            )
            return []
        return names

    def refresh(self) -> None:
        """Takes in what an SWMR writer has flushed since."""
        chunk_cache, known = self.handle.chunk_cache, self.labels
        self.close()
        with reading(self.path), closing(self):
            self._describe(self.handle.file, self.x, self.y)
        self.handle.chunk_cache = chunk_cache
        if len(self.labels) < len(known):
            raise changed(self.path, "written anew")

    @property
    def slow_to_shuffle(self) -> bool:
        """Whether reading one image decompresses many."""
        return self.filtered and self.chunk_rows >= MANY_ROWS and self.memory is None

    def blocks(self) -> Blocks | None:
        if self.offsets is not None or self.memory is not None:
            return None
        return Blocks(self.chunk_rows, self.row_shape, self.layout == "nchw", self.slow_to_shuffle)

    def will_read_blocks(self) -> None:
        self.handle.chunk_cache = (0, 0)

    def extents(self) -> Extents:
        # h5py's handle stays open meanwhile, and its lock keeps writers out.
        chunks = Chunks(self.handle, self.x, self.read_into)
        if self.offsets is not None:
            ends = self.offsets.astype(np.int64)
            return Extents(chunks.offsets_of(ends[:-1], ends[1:]), np.diff(ends), file=chunks.file)
        rows, shapes = np.arange(len(self)), coding_of(self.row_shape, self.layout == "nchw")
        return Extents(
            chunks.offsets_of(rows, rows + 1),
            chunks.row_bytes,
            shapes,
            chunks.file,
            read_rows=chunks.read_into,
        )

    def hold_in_memory(self, memory: SharedArray) -> None:
        self.read_into(0, memory.array)
        self.check_unchanged()
        self.memory, self.reads = memory, f"{self.reads} in memory"

    def read(self, rows: int | slice) -> np.ndarray:
        """Part of the image dataset, as it is stored."""
        if self.memory is not None:
            return self.memory.array[rows]
        with reading(self.path if isinstance(rows, slice) else self.name(rows)):
            return self.handle[self.x][rows]

    def read_into(self, start: int, out: np.ndarray) -> None:
        with reading(self.path):
            self.handle[self.x].read_direct(out, slice(start, start + len(out)))

    def channels_last(self, rows: np.ndarray) -> np.ndarray:
        """Stored rows as a view shaped (N, H, W, C)."""
        return {"nhwc": rows, "nhw": rows[..., None]}.get(self.layout, np.moveaxis(rows, 1, -1))

    def encoded(self, index: int) -> bytes | None:
        if self.offsets is None:
            return None
        return self.read(slice(self.offsets[index], self.offsets[index + 1])).tobytes()

    def picture(self, row: np.ndarray) -> Image.Image:
        """One row of the image dataset as a picture."""
        if self.layout == "nchw":
            planes = [Image.fromarray(plane) for plane in row]
            return Image.merge("RGB", planes) if len(planes) == 3 else planes[0]
        return from_array(self.channels_last(row[None])[0])

    def image(self, index: int) -> Image.Image:
        if data := self.encoded(index):
            return decode(data, self.name(index), exif=self.exif, channels=self.channels)
        return self.picture(self.read(index))

    def files(self) -> Iterator[str]:
        return map(str, self._files)

    def check_unchanged(self) -> None:
        if self.memory is None:
            self.handle.check_unchanged()

    def close(self) -> None:
        self.handle.close()
