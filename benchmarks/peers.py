"""`native` against WebDataset, LitData, Hugging Face datasets and SPDL, and each against a plain script."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

import benchlib
from benchlib import Recipe
from benchlib.bench.counting import images_of
from benchlib.data.formats.litdata import library
from benchmarks.rounds import arguments, compare, rates_of

WORKERS, BATCH_SIZE = 2, 64
TRANSFORM = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.PILToTensor(),
    ]
)
MEAN, STD = (255 * torch.tensor(values).view(3, 1, 1) for values in (Recipe.mean, Recipe.std))


class Normalised:
    """Workers send 8 bits, and each batch is normalised as a whole. That is the faster way."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader, self._batch = loader, torch.empty(BATCH_SIZE, 3, 224, 224)

    def __iter__(self) -> Iterator[torch.Tensor]:
        for images in map(images_of, self._loader):
            yield self._batch[: len(images)].copy_(images).sub_(MEAN).div_(STD)


def plain_webdataset(samples: Any) -> Iterable[Any]:
    import webdataset

    shards = webdataset.WebDataset([*samples.files()], shardshuffle=100).shuffle(1000).decode("pil")
    pairs = shards.to_tuple(samples.x, "cls").map_tuple(TRANSFORM, None).batched(BATCH_SIZE)
    return webdataset.WebLoader(pairs, batch_size=None, num_workers=WORKERS)


def _of_item(item: dict[str, Any]) -> Any:
    return TRANSFORM(Image.open(BytesIO(item["image"])).convert("RGB")), item["row"]


def plain_litdata(samples: Any) -> Iterable[Any]:
    dataset = library().StreamingDataset(str(samples.chunks), shuffle=True, transform=_of_item)
    return library().StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=WORKERS)


def _of_rows(rows: dict[str, Any]) -> dict[str, Any]:
    return {"image": [TRANSFORM(image.convert("RGB")) for image in rows["image"]], "label": rows["label"]}


def plain_huggingface(files: Sequence[str]) -> Iterable[Any]:
    import datasets

    dataset = datasets.concatenate_datasets([*map(datasets.Dataset.from_file, files)]).with_transform(
        _of_rows
    )
    return DataLoader(dataset, BATCH_SIZE, True, num_workers=WORKERS, persistent_workers=True)


def _of_files(files: list[str]) -> torch.Tensor:
    return torch.stack([TRANSFORM(Image.open(file).convert("RGB")) for file in files])


class PlainSpdl:
    def __init__(self, samples: Any) -> None:
        self._files, self._processes = [*samples.files()], ProcessPoolExecutor(WORKERS)
        self._processes.submit(int).result()

    def __iter__(self) -> Any:
        from spdl.pipeline import PipelineBuilder

        builder = (
            PipelineBuilder().add_source(np.random.permutation(self._files).tolist()).aggregate(BATCH_SIZE)
        )
        builder = builder.pipe(_of_files, concurrency=WORKERS, executor=self._processes)
        pipeline = builder.add_sink(2).build(num_threads=1)
        with pipeline.auto_stop():
            yield from pipeline


PLAIN: dict[str, Callable[[Any], Iterable[Any]]] = {
    "webdataset": lambda loader: plain_webdataset(loader.samples),
    "litdata": lambda loader: plain_litdata(loader.samples),
    "huggingface": lambda loader: plain_huggingface([*loader.files()]),
    "spdl": lambda loader: PlainSpdl(loader.samples),
}


def _epoch(loader: Iterable[Any]) -> int:
    return sum(len(images_of(batch)) for batch in loader)


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=3)
    parser.add_argument("--peers", nargs="+", choices=PLAIN, default=list(PLAIN))
    args, threads = parser.parse_args(argv), torch.get_num_threads()
    torch.set_num_threads(1)  # idle threads would spin, and slow the plain scripts' workers
    with ExitStack() as stack:

        def load(source: Any, backend: str) -> Any:
            options: dict[str, Any] = {"workers": WORKERS, "batch_size": BATCH_SIZE, "copy": False}
            loader = stack.enter_context(benchlib.load(source, backend=backend, **options))
            loader.build_index()  # or the first round would depend on what an earlier run left in the cache
            return loader

        loaders = {name: load(args.source, name) for name in ("native", *args.peers)}
        loaders |= {f"plain {name}": Normalised(PLAIN[name](loaders[name])) for name in args.peers}
        if "webdataset" in loaders:
            loaders["native on its shards"] = load([*loaders["webdataset"].files()], "native")
        rates = rates_of({name: partial(_epoch, loader) for name, loader in loaders.items()}, args.rounds)
    torch.set_num_threads(threads)
    for name in args.peers:
        print(compare(rates, "native", name), compare(rates, name, f"plain {name}"), sep="\n")
    if "webdataset" in rates:
        print(compare(rates, "native on its shards", "webdataset"))


if __name__ == "__main__":
    main()
