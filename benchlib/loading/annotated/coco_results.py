"""Maps a model's predictions back to the stored images, in the form that COCO's evaluation takes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from benchlib.base.errors import BenchlibError
from benchlib.base.randomness import seeded
from benchlib.loading.annotated.batches import AnnotatedBatches

_SAME = 1e-2  # px
_KEYS = ("boxes", "labels", "scores", "masks", "keypoints")


class CocoResults:
    def __init__(self, batches: AnnotatedBatches) -> None:
        self._batches, self._maps = batches, dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]()

    @cached_property
    def _index_of(self) -> dict[int | str, int]:
        scene = self._batches.reader.scene
        return {scene(index).image_id: index for index in self._batches.others.tolist()}

    def _size_of(self, image_id: Any) -> tuple[int, int]:
        if image_id not in self._index_of:
            raise BenchlibError(f"This loader has no image with the id {image_id}. Give it its own targets.")
        scene = self._batches.reader.scene(index := self._index_of[image_id])
        return (scene.height, scene.width) if scene.height else self._batches.example(index).size

    def _map_for(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the factor and the offset, for x and y, that take stored places to delivered ones."""
        if (height, width) not in self._maps:
            centres = np.array([(0.45, 0.45), (0.55, 0.55), (0.45, 0.55)]) * (width, height)
            reach = np.array([width, height]) / 40
            probe = np.hstack([centres - reach, centres + reach])
            found = []
            for seed in range(8 if not self._maps else 1):
                with seeded(seed):
                    self._batches.seed_pipelines(seed)
                    boxes = self._batches.transformed(self._batches.blank(height, width, probe.tolist()))[1][
                        "boxes"
                    ]
                found.append((boxes[:, :2] + boxes[:, 2:]).double().numpy() / 2)
            is_fixed = all(one.shape == (3, 2) and np.allclose(one, found[0], atol=_SAME) for one in found)
            if self._batches.has_mosaic or not is_fixed:
                raise BenchlibError(
                    "This loader augments, so its boxes cannot be mapped back. Use one for evaluation."
                )
            factor = (found[0][1] - found[0][0]) / (centres[1] - centres[0])
            offset = found[0][0] - factor * centres[0]
            if (factor <= 0).any() or not np.allclose(factor * centres + offset, found[0], atol=_SAME):
                raise BenchlibError(
                    "This loader turns or mirrors its images. Use one that only resizes, crops or pads."
                )
            self._maps[height, width] = factor, offset
        return self._maps[height, width]

    def __call__(
        self, predictions: Sequence[Mapping[str, Any]], targets: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        if len(predictions) != len(targets):
            raise BenchlibError(
                f"There are {len(predictions)} predictions for {len(targets)} targets. Give one each."
            )
        results = []
        for prediction, target in zip(predictions, targets, strict=True):
            image_id = (
                target["image_id"].item() if torch.is_tensor(target["image_id"]) else target["image_id"]
            )
            size = self._size_of(image_id)
            own = {
                name: torch.as_tensor(value).detach().cpu()
                for name, value in prediction.items()
                if name in _KEYS
            }
            results += [{"image_id": image_id, **one} for one in _objects(own, size, *self._map_for(*size))]
        return results


def _run_lengths(
    mask: torch.Tensor, size: tuple[int, int], factor: np.ndarray, offset: np.ndarray
) -> dict[str, Any]:
    from pycocotools.mask import encode

    inside = np.pad((mask.float() > 0.5).numpy().reshape(mask.shape[-2:]), 1)
    columns, rows = (
        np.floor((np.arange(side) + 0.5) * scale + shift + 1).astype(int).clip(0, most - 1)
        for side, scale, shift, most in zip(size[::-1], factor, offset, inside.shape[::-1], strict=True)
    )
    runs = encode(np.asfortranarray(inside[rows][:, columns], np.uint8))
    return {"size": list(size), "counts": runs["counts"].decode()}


def _objects(
    prediction: dict[str, torch.Tensor], size: tuple[int, int], factor: np.ndarray, offset: np.ndarray
) -> list[dict[str, Any]]:
    corners = ((prediction["boxes"].double().numpy().reshape(-1, 2, 2) - offset) / factor).clip(0, size[::-1])
    scores, objects = prediction.get("scores", torch.ones(len(corners))), []
    for number, (start, end) in enumerate(corners):
        one: dict[str, Any] = {
            "category_id": int(prediction["labels"][number]),
            "score": float(scores[number]),
        }
        one |= {"bbox": [*start.tolist(), *(end - start).tolist()]}
        if "masks" in prediction:
            one["segmentation"] = _run_lengths(prediction["masks"][number], size, factor, offset)
        if "keypoints" in prediction:
            points = prediction["keypoints"][number].double().numpy()
            one["keypoints"] = (
                np.column_stack([(points[:, :2] - offset) / factor, points[:, 2]]).ravel().tolist()
            )
        objects.append(one)
    return objects
