"""Goes through a transform's parts in turn, for as long as steps do the same."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from benchlib.recipes.chance import RandomApply, RandomChoice
from benchlib.recipes.erasing import RandomErasing
from benchlib.recipes.reading import of_timm, of_torchvision
from benchlib.recipes.reading.of_torchvision import Unknown, floats, require
from benchlib.recipes.steps import Steps, shape_after

_READERS = {"torchvision": of_torchvision.READERS, "timm": of_timm.READERS}
_TO_FLOATS = ("ToTensor", "MaybeToTensor")
_TO_BYTES = ("PILToTensor", "ToImage", "MaybePILToTensor")


def known_name(part: Any) -> str:
    """Empty for anything but torchvision's and timm's own classes. A subclass may do anything."""
    return type(part).__name__ if type(part).__module__.partition(".")[0] in _READERS else ""


def flattened(transform: Any) -> Iterator[Any]:
    kind = type(transform)
    if known_name(transform) == "Compose":
        yield from (part for each in transform.transforms for part in flattened(each))
    elif (kind.__module__, kind.__name__) == ("torch.nn.modules.container", "Sequential"):
        yield from (part for each in transform for part in flattened(each))
    elif (kind.__module__, kind.__name__) != ("torch.nn.modules.linear", "Identity"):
        yield transform


@dataclass(frozen=True)
class SoFar:
    """What some parts do to a picture."""

    channels: int
    steps: Steps = ()
    form: Literal["picture", "bytes", "floats"] = "picture"  # PIL's, or a tensor from 0 to 255, or to 1
    mean: tuple[float, ...] | None = None  # this and `std` once it is normalised
    std: tuple[float, ...] = (1.0,)

    @property
    def takes_pixel_steps(self) -> bool:
        return self.mean is None and not any(step.on_floats for step in self.steps)

    def then(self, part: Any) -> "SoFar":
        """Raises `Unknown`."""
        name = known_name(part)
        if name in _TO_FLOATS or name in _TO_BYTES:
            if self.form != "picture":
                require(name == "ToImage" or name.startswith("Maybe"))
                return self
            return replace(self, form="floats" if name in _TO_FLOATS else "bytes")
        if name in ("ToDtype", "ConvertImageDtype"):
            return self._in_dtype(str(part.dtype), getattr(part, "scale", True))
        if name == "Normalize":
            return self._normalised(floats(part.mean), floats(part.std))
        if name in ("ToPureTensor", "Identity") or (name == "RGB" and self.channels == 3):
            return self
        if name in ("RandomApply", "RandomChoice"):
            return self._chosen(part, name)
        reader = _READERS.get(type(part).__module__.partition(".")[0], {}).get(name)
        if reader is None:
            raise Unknown
        require(self.form == "picture" or getattr(part, "antialias", True))
        step = reader(part, 255 if self.form == "floats" else 1)
        if isinstance(step, RandomErasing):
            require(self.form == "floats" and len(step.value) in (1, self.channels))
        else:
            require(self.takes_pixel_steps)
        channels = getattr(part, "num_output_channels", self.channels)
        return replace(self, steps=(*self.steps, step), channels=channels)

    def _in_dtype(self, dtype: str, scales: bool) -> "SoFar":
        if dtype == "torch.uint8":
            require(self.form == "bytes")
            return self
        require(dtype == "torch.float32" and (self.form == "floats" or (self.form == "bytes" and scales)))
        return replace(self, form="floats")

    def _normalised(self, mean: tuple[float, ...], std: tuple[float, ...]) -> "SoFar":
        require(self.form == "floats" and self.mean is None and min(std) > 0)
        require({len(mean), len(std)} <= {1, self.channels})
        mean, std = ((values * 3)[: self.channels] for values in (mean, std))
        steps = []
        for step in self.steps:
            if isinstance(step, RandomErasing):  # whose value is normalised with the rest
                require(step.noise == "none")
                value = tuple((v - m) / s for v, m, s in zip(step.value * 3, mean, std, strict=False))
                step = replace(step, value=value)
            steps.append(step)
        return replace(self, steps=tuple(steps), mean=mean, std=std)

    def _branch(self, parts: Any) -> Steps:
        branch = start = replace(self, steps=())
        for part in (part for each in parts for part in flattened(each)):
            branch = branch.then(part)
        require(replace(branch, steps=()) == start and branch.takes_pixel_steps)
        return branch.steps

    def _chosen(self, part: Any, name: str) -> "SoFar":
        require(self.takes_pixel_steps)
        if name == "RandomApply":
            options: tuple[Steps, ...] = (self._branch(part.transforms), ())
            step: RandomApply | RandomChoice = RandomApply(options[0], part.p)
        else:
            options = tuple(self._branch([option]) for option in part.transforms)
            step = RandomChoice(options, part.p and floats(part.p))
        some_shape = shape_after(self.steps) or (1009, 1013)
        require(len({shape_after(option, some_shape) for option in options}) == 1)
        return replace(self, steps=(*self.steps, step))
