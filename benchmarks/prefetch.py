"""`benchlib.prefetch` against a plain `.to(device)`, each feeding a training step. It needs only PyTorch."""

import argparse
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import models

import benchlib


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="resnet18")
    for name, default in (("batch-size", 256), ("size", 224), ("batches", 30), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(argv)

    images = torch.randint(0, 256, (args.batch_size, 3, args.size, args.size), dtype=torch.uint8)
    batches = [(images, torch.zeros(args.batch_size, dtype=torch.int64))] * args.batches
    prefetched = benchlib.prefetch(batches, device=args.device)
    device, recipe = prefetched.device, benchlib.Recipe()
    model = models.get_model(args.model).to(device)
    mean, std = (
        255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (recipe.mean, recipe.std)
    )

    def seconds(loader: Iterable[Any]) -> float:
        began = time.perf_counter()
        for x, y in loader:
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
        loss.item()  # waits for the GPU
        return time.perf_counter() - began

    def plain() -> Iterator[Any]:
        return (((x.to(device).float() - mean) / std, y.to(device)) for x, y in batches)

    rounds = np.array([(seconds(plain()), seconds(prefetched)) for _ in range(1 + args.rounds)])[1:]
    slow, fast = args.batch_size * args.batches / np.median(rounds, axis=0)
    ratios = rounds[:, 0] / rounds[:, 1]
    print(
        f"{args.model} on {device}: prefetch {fast:,.0f} images/s; plain {slow:,.0f}; "
        f"ratio {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
    )


if __name__ == "__main__":
    main()
