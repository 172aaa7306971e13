"""What is done to an image together with its mask or its objects."""

from dataclasses import dataclass
from typing import Any

from benchlib.base.errors import BenchlibError, check_int
from benchlib.transforms.reading.own_code import fingerprint
from benchlib.transforms.steps import LARGEST_SIDE

GRAY = (114, 114, 114)  # around a letterbox or a mosaic
# Each recipe, and the side that `image_size` replaces. 0 for one that keeps the stored scale.
PAIRED_RECIPES = {"segmentation": 480, "ssd": 0, "lsj": 1024, "multiscale": 800, "yolo": 640, "flip": 0}


@dataclass(frozen=True)
class PairedTransform:
    """A recipe by its name, or else the user's own transform."""

    recipe: str = ""
    size: int = 0
    transform: Any = None

    @classmethod
    def named(cls, recipe: str, image_size: Any) -> "PairedTransform":
        usual = PAIRED_RECIPES.get(recipe, 0)
        if image_size is None:
            return cls(recipe, usual)
        if not usual:
            raise BenchlibError(f"image_size has no effect with recipe={recipe!r}, which does not resize.")
        return cls(recipe, check_int("image_size", image_size, 8, LARGEST_SIDE))

    def __str__(self) -> str:
        return fingerprint([self.transform]) if self.transform else f"{self.recipe} {self.size or ''}".strip()
