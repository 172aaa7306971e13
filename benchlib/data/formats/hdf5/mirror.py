"""Copies an HDF5 file with a subset of its rows, and keeps everything else as it is."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import h5py
import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.formats.hdf5.file import check_depth, filters_of, reading

# These hold addresses within the file. Attaching the scales again writes them anew.
_SCALE_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST")


def walk(
    group: h5py.Group, prefix: str = "", seen: dict[object, str] | None = None
) -> Iterator[tuple[str, object]]:
    """Yields each path with its object, a link to copy as it is, or the earlier path of the same object.

    An external link is followed, since the rows behind it must be split too.
    """
    seen = {group.id: "/"} if seen is None else seen
    for name in group:
        path, link = f"{prefix}/{name}", group.get(name, getlink=True)
        item = None if isinstance(link, h5py.SoftLink) else group.get(name)
        if item is None:
            yield path, link
        elif seen.setdefault(item.id, path) != path:
            yield path, seen[item.id]
        else:
            yield path, item
            if isinstance(item, h5py.Group):
                check_depth(path, item)
                yield from walk(item, path, seen)


def rows_per_block(dataset: h5py.Dataset, budget: float) -> int:
    """Returns how many rows fit into `budget` bytes, in whole chunks and at least one."""
    row_bytes = dataset.dtype.itemsize * math.prod(dataset.shape[1:])
    if dataset.dtype.hasobject:  # of unknown length, but no longer on average than the file allows
        row_bytes = 16 * row_bytes + dataset.file.id.get_filesize() // max(1, len(dataset))
    step = dataset.chunks[0] if dataset.chunks else 1
    return step * max(1, int(budget / max(1, row_bytes)) // step)


def _transfer(dataset: h5py.Dataset, start: int, rows: np.ndarray, *, write: bool) -> None:
    space = dataset.id.get_space()
    space.select_hyperslab((start,) + (0,) * (dataset.ndim - 1), rows.shape[: dataset.ndim])
    # In the file's own type, so that no conversion can change a string's padding or an odd number format.
    stored_type = None if dataset.dtype.hasobject else dataset.id.get_type()
    memory = h5py.h5s.create_simple(rows.shape[: dataset.ndim])
    (dataset.id.write if write else dataset.id.read)(memory, space, rows, stored_type)


def read_rows(dataset: h5py.Dataset, start: int, count: int) -> np.ndarray:
    dtype = dataset.dtype if dataset.dtype.hasobject else np.dtype(f"V{dataset.id.get_type().get_size()}")
    rows = np.zeros((count, *dataset.shape[1:]), dtype)
    with reading(f"{dataset.name} in {dataset.file.filename}"):
        _transfer(dataset, start, rows, write=False)
    return rows


def write_rows(dataset: h5py.Dataset, start: int, rows: np.ndarray) -> None:
    """Writes rows from `start` on.

    On HDF5 2, Blosc2 fails on a chunk that it makes larger. Such a one is stored unfiltered.
    """
    try:
        _transfer(dataset, start, rows, write=True)
    except OSError as error:
        if "too small after filter" not in str(error):
            raise
        for piece in dataset.iter_chunks(
            (slice(start, start + len(rows)), *map(slice, [0] * dataset.ndim, rows.shape[1:]))
        ):
            values = rows[piece[0].start - start : piece[0].stop - start][(slice(None), *piece[1:])]
            try:
                dataset[piece] = np.ascontiguousarray(values).view(dataset.dtype)
            except OSError:
                whole = np.zeros(dataset.chunks, rows.dtype)
                whole[tuple(map(slice, values.shape))] = values
                mask = (1 << len(filters_of(dataset))) - 1
                dataset.id.write_direct_chunk([part.start for part in piece], whole.tobytes(), mask)


def _stored_elsewhere(dataset: h5py.Dataset) -> bool:
    return bool(dataset.is_virtual or dataset.external)


def create_like(source: h5py.Dataset, file: h5py.File, path: str, rows: int) -> h5py.Dataset:
    # With its own properties, a dataset that is stored in other files would write into those.
    properties = None if _stored_elsewhere(source) else source.id.get_create_plist()
    # A chunk may not exceed the largest shape, so that grows to keep the chunking of a short side.
    longest = None if source.maxshape[0] is None else max(rows, source.chunks[0] if source.chunks else 0)
    shape = (rows, *source.shape[1:])
    limits = tuple(h5py.h5s.UNLIMITED if n is None else n for n in (longest, *source.maxshape[1:]))
    space = h5py.h5s.create_simple(shape, limits if source.chunks else shape)
    file[path] = h5py.Dataset(h5py.h5d.create(file.id, None, source.id.get_type().copy(), space, properties))
    return file[path]


def _deal_rows(
    source: h5py.Dataset,
    sides: list[tuple[h5py.Dataset, np.ndarray]],
    budget: float,
    advance: Callable[[int], None],
) -> None:
    """Reads `source` once, and gives each side the rows that its mask selects."""
    # At once in memory: a block, its selection, and that joined to what was held back.
    block = rows_per_block(source, budget / 4)
    held: list[np.ndarray | None] = [None] * len(sides)
    written = [0] * len(sides)
    is_wanted = source.size and any(mask.any() for _, mask in sides)
    for start in range(0, len(source) if is_wanted else 0, block):
        rows = read_rows(source, start, min(block, len(source) - start))
        for side, (dest, mask) in enumerate(sides):
            chosen, earlier = rows[mask[start : start + block]], held[side]
            chosen = chosen if earlier is None else np.concatenate([earlier, chosen], dtype=rows.dtype)
            # Only whole chunks are written until the end, or one would be compressed several times.
            last = start + block >= len(source)
            ready = len(chosen) if last or not dest.chunks else len(chosen) - len(chosen) % dest.chunks[0]
            if ready:
                write_rows(dest, written[side], chosen[:ready])
            written[side], held[side] = written[side] + ready, chosen[ready:].copy()
        advance(len(rows))


def _refuse_references(stored_type: h5py.h5t.TypeID, what: str) -> None:
    if stored_type.detect_class(h5py.h5t.REFERENCE):
        raise BenchlibError(
            f"{what} holds HDF5 references, which would point nowhere in a copy. Store paths instead."
        )


def _copy_attributes(source: h5py.HLObject, dest: h5py.HLObject) -> None:
    for name in source.attrs:
        if name in _SCALE_ATTRIBUTES:
            continue
        attribute = source.attrs.get_id(name)
        stored_type = attribute.get_type().copy()
        _refuse_references(stored_type, f"Attribute {name!r} of {source.name}")
        if attribute.dtype.hasobject or attribute.shape is None:
            dest.attrs.create(name, source.attrs[name], dtype=attribute.dtype)
            continue
        value = np.zeros(attribute.shape, f"V{stored_type.get_size()}")
        attribute.read(value, stored_type)
        h5py.h5a.create(dest.id, name.encode(), stored_type, attribute.get_space()).write(value, stored_type)


def tracks_order(group: h5py.Group) -> bool:
    return bool(group["."].id.get_create_plist().get_link_creation_order())


def mirror(
    source: h5py.File,
    sides: Sequence[tuple[h5py.File, np.ndarray | None]],
    per_row: Collection[str],
    budget: float,
    advance: Callable[[int], None],
    create: Callable[[h5py.Dataset, h5py.File, str, int], h5py.Dataset] = create_like,
) -> None:
    """Gives each side the rows in its mask of the datasets `per_row`, and all of everything else.

    A mask of None takes every row. `create` makes each empty dataset that gets rows.
    """
    objects: dict[str, h5py.HLObject] = {"/": source["/"]}
    for path, item in walk(source):
        if isinstance(item, h5py.HLObject):
            objects[path] = item
        if isinstance(item, h5py.Dataset):
            _refuse_references(item.id.get_type(), path)
            if path in per_row or (item.shape and _stored_elsewhere(item)):
                everything = np.ones(len(item), bool)
                masks = [mask if path in per_row and mask is not None else everything for _, mask in sides]
                dests = [
                    create(item, file, path, int(mask.sum()))
                    for (file, _), mask in zip(sides, masks, strict=True)
                ]
                _deal_rows(
                    item,
                    list(zip(dests, masks, strict=True)),
                    budget,
                    advance if path in per_row else lambda rows: None,
                )
                continue
        for file, _ in sides:
            if isinstance(item, h5py.Group):
                file.create_group(path, track_order=tracks_order(item))
            elif isinstance(item, h5py.HLObject):
                file.copy(item, path, without_attrs=True)
            else:
                file[path] = file[item] if isinstance(item, str) else item

    paths = {item.id: path for path, item in objects.items()}
    for file, _ in sides:
        for path, item in objects.items():
            _copy_attributes(item, file[path])
        for path, item in objects.items():
            for axis, scales in enumerate(item.dims if "DIMENSION_LIST" in item.attrs else ()):
                for scale in scales.values():
                    file[path].dims[axis].attach_scale(file[paths[scale.id]])
