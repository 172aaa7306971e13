"""Random erasing, which works on normalised images."""

from dataclasses import dataclass, replace
from typing import Any

from benchlib.transforms.chance import draw_from
from benchlib.transforms.geometry import Range
from benchlib.transforms.steps import Step

NOISES = ("none", "box", "pixel")  # how often a standard normal value is drawn for each channel


@dataclass(frozen=True)
class RandomErasing(Step):
    probability: float
    scale: Range = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    value: tuple[float, ...] = (0.0,)  # one for all channels, or one for each
    noise: str = "none"
    counts: tuple[int, ...] = (1,)  # of boxes, which share the area

    on_floats = True

    def _apply(self, image: Any) -> Any:
        import torch
        from torchvision.transforms import RandomErasing as Theirs

        if torch.rand(1) >= self.probability:
            return image
        count = draw_from(self.counts)
        for _ in range(count):
            value = torch.randn(len(image)).tolist() if self.noise == "box" else list(self.value)
            scale = (self.scale[0] / count, self.scale[1] / count)
            image = Theirs(1, scale, self.ratio, "random" if self.noise == "pixel" else value)(image)
        return image

    def in_torchvision(self, transforms: Any) -> Any:
        return self._apply

    def in_levels(self, mean: tuple[float, ...], std: tuple[float, ...]) -> "RandomErasing":
        """Returns this step for an image of 8 bits, which stands for a normalised one."""
        levels = (round(255 * (v * s + m)) for v, m, s in zip(self.value * 3, mean, std, strict=False))
        return replace(self, value=tuple(min(max(level, 0), 255) for level in levels))
