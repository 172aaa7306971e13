"""HDF5 compression codecs, by name."""

import re
from typing import Any

from benchlib.base.errors import BenchlibError, check_choice, check_int

SHUFFLE = "shuffle+"  # before a codec: it first sorts each value's bytes apart, which helps from 16 bits up
# Lowest, default and highest level. None for a codec without levels.
_LEVELS = {"lzf": None, "gzip": (0, 4, 9), "lz4": None, "zstd": (1, 3, 22), "blosc2": (0, 5, 9)}


def parse_codec(given: object) -> str | None:
    """Returns the one spelling of a codec: None, "lzf", "gzip:4" or "shuffle+gzip:4".

    It also takes "gzip", "gzip-4" and ("gzip", 4).
    """
    first = given[0] if isinstance(given, tuple | list) and given else given
    if isinstance(first, str) and first.lower().startswith(SHUFFLE):
        rest = first[len(SHUFFLE) :]
        codec = parse_codec((rest, *given[1:]) if isinstance(given, tuple | list) else rest)
        return codec and SHUFFLE + codec.removeprefix(SHUFFLE)
    if given is None or given is False:  # h5py takes False for gzip level 0, which nobody means
        return None
    level: object = None
    if isinstance(given, tuple | list) and len(given) == 2:
        given, level = given
    elif isinstance(given, str) and (match := re.fullmatch(r"(\w+)[:=\- ](\d+)|(gzip|zstd)(\d+)", given)):
        given, level = match[1] or match[3], int(match[2] or match[4])
    name = str(given).lower() if isinstance(given, str) else given
    check_choice("compression", name, ("none", *_LEVELS))
    levels = _LEVELS.get(str(name))
    if levels is None:
        if level is not None:
            raise BenchlibError(f"compression {name!r} has no levels. Leave out the {level}.")
        return None if name == "none" else str(name)
    low, default, high = levels
    return f"{name}:{check_int(f'{name} level', default if level is None else level, low, high)}"


def filter_arguments(codec: str | None) -> dict[str, Any]:
    """Returns the arguments of h5py's `create_dataset` for a codec as `parse_codec` spells it."""
    if codec is None:
        return {}
    import hdf5plugin

    name, _, level = codec.removeprefix(SHUFFLE).partition(":")
    shuffles = codec.startswith(SHUFFLE)
    if shuffles and name != "blosc2":  # which does that itself
        return {**filter_arguments(codec.removeprefix(SHUFFLE)), "shuffle": True}
    match name:
        case "lzf":
            return {"compression": "lzf"}
        case "gzip":
            return {"compression": "gzip", "compression_opts": int(level)}
        case "lz4":
            return dict(hdf5plugin.LZ4())
        case "zstd":
            return dict(hdf5plugin.Zstd(clevel=int(level)))
        case "blosc2":
            filters = hdf5plugin.Blosc2.SHUFFLE if shuffles else hdf5plugin.Blosc2.NOFILTER
            return dict(hdf5plugin.Blosc2(cname="lz4", clevel=int(level), filters=filters))
    return {}
