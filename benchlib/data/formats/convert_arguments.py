"""The arguments of `benchlib.convert`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from benchlib.base.errors import BenchlibError, check_bool, check_int
from benchlib.base.signatures import defaults
from benchlib.data.formats.format import Format
from benchlib.data.formats.hdf5.format import HDF5
from benchlib.data.formats.table import storage_option_names
from benchlib.data.options import SourceArguments

_AS_WITHOUT_CHUNKS = (("layout", "nhwc"), ("chunk", 1), ("compression", None))
_IN_STORAGE = {"shuffle": "preshuffle", "seed": "preshuffle_seed"}


@dataclass(frozen=True, kw_only=True)
class ConvertArguments(SourceArguments):
    """How a source is read and written in another format.

    Args:
        size: The side of the stored images, or None to keep their size. "auto" is 256 for photos in HDF5 or
            beton, and otherwise None.
        fit: crop (the centre square, HDF5's default), stretch, or short or long to cap that side.
        resizer: bilinear, nearest, bicubic or lanczos.
        encoding: raw or jpeg. With size=None, jpeg keeps the original bytes.
        quality: Of the JPEGs.
        layout: Of raw HDF5: nhwc, the default, or nchw.
        chunk: Images in each chunk of raw HDF5, or None for no chunks. By default 1.
        compression: Of raw HDF5: lzf, gzip, lz4, zstd or blosc2, perhaps with a level as in gzip:9.
        channels: 1 stores gray.
        shuffle: Writes the samples in shuffled order.
        seed: Decides that order.
        shards: For tar and Parquet: writes that many numbered files, and returns their pattern.
        workers: Processes that decode and compress. By default one for each core.
        overwrite: Needed to replace anything but an untouched output of the same source and split.
    """

    size: int | Literal["auto"] | None = "auto"
    fit: str | None = None
    resizer: str = "bilinear"
    encoding: str = "raw"
    quality: int = 90
    layout: str | None = None
    chunk: int | Literal["auto"] | None = "auto"
    compression: str | tuple[str, int] | None = "auto"
    channels: int | None = None
    shuffle: bool = False
    seed: int = 0
    workers: int | None = None
    shards: int | None = None
    overwrite: bool = False
    columns: None = field(default=None, init=False)  # a copy holds only images and targets

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool("overwrite", self.overwrite)
        check_bool("shuffle", self.shuffle)
        if self.workers is not None:
            object.__setattr__(self, "workers", check_int("workers", self.workers, 0))

    def storage_for(self, format: Format, name: str) -> dict[str, Any]:
        """Returns the options of the format that differ from their defaults, for the file of that name."""
        if self.shards is not None and not format.list_shards:
            raise BenchlibError(f"{format.name} has no option shards. Leave it out for {name}.")
        options = {
            _IN_STORAGE.get(option, option): getattr(self, option)
            for option, default in defaults(type(self)).items()
            if _IN_STORAGE.get(option, option) in storage_option_names() and getattr(self, option) != default
        }
        if format is not HDF5:  # where these say nothing new
            options = dict(pair for pair in options.items() if pair not in _AS_WITHOUT_CHUNKS)
        if foreign := [option for option in options if option not in format.options.names()]:
            raise BenchlibError(f"{format.name} has no option {', '.join(foreign)}. Leave it out for {name}.")
        return options

    @property
    def keeps_every_sample(self) -> bool:
        """Whether the copy is to have all samples, with the labels that they have."""
        chooses = self.val_fraction or self.classes or self.target or self.on_error != "raise"
        return self.split in (None, "all") and not chooses
