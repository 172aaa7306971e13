"""Goes through a transform's parts in turn, for as long as steps do the same."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

from benchlib.base.errors import BenchlibError
from benchlib.transforms.chance import RandomApply, RandomChoice
from benchlib.transforms.colour import ColorJitter, Grayscale, Sometimes
from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.geometry import Flip, RandomVerticalFlip
from benchlib.transforms.reading import of_timm, of_torchvision
from benchlib.transforms.reading.of_torchvision import Unknown, floats, require
from benchlib.transforms.steps import Steps, shape_after

_READERS = {"torchvision": of_torchvision.READERS, "timm": of_timm.READERS}
TO_FLOATS = ("ToTensor", "MaybeToTensor")
TO_BYTES = ("PILToTensor", "ToImage", "MaybePILToTensor")
_EXACT = ("CenterCrop", "RandomCrop", "Pad", "RandomHorizontalFlip", "RandomVerticalFlip", "RandomErasing")
_MAGNIFYING = ("RandomEqualize", "RandomAutocontrast", "RandomSolarize", "RandomPosterize")
_MOST_RECOLOURINGS = 2  # of a tensor. Each is up to a level darker than of a picture


def known_name(part: Any) -> str:
    """Returns the name of a torchvision or timm class. A subclass may do anything, and so has none."""
    return type(part).__name__ if type(part).__module__.partition(".")[0] in _READERS else ""


def magnifies_rounding(part: Any) -> bool:
    """Returns True for a step that can turn a difference of one level into many."""
    if known_name(part) in ("Compose", "RandomApply", "RandomChoice"):
        return any(map(magnifies_rounding, part.transforms))
    return known_name(part) in _MAGNIFYING


def is_altered(part: Any) -> bool:
    """Returns True for a step with a hook, or with a method of its own in place of its class's."""
    own = getattr(part, "__dict__", {})
    has_hooks = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(has_hooks) or any(callable(vars(part)[name]) for name in own if hasattr(type(part), name))


def parts_of_preset(preset: Any) -> list[Any]:
    """Returns transforms that do what the `transforms()` of torchvision's classifier weights do."""
    import torch
    from torchvision import transforms
    from torchvision.transforms import v2

    return [
        transforms.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias),
        transforms.CenterCrop(preset.crop_size),
        v2.ToImage(),
        v2.ToPureTensor(),
        transforms.ConvertImageDtype(torch.float32),
        transforms.Normalize(preset.mean, preset.std),
    ]


def flattened(transform: Any) -> Iterator[Any]:
    kind = type(transform)
    if is_altered(transform):
        yield transform
    elif known_name(transform) == "Compose":
        yield from (part for each in transform.transforms for part in flattened(each))
    elif (kind.__module__, kind.__name__) == ("torch.nn.modules.container", "Sequential"):
        yield from (part for each in transform for part in flattened(each))
    elif known_name(transform) == "ImageClassification":
        yield from parts_of_preset(transform)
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
    # Steps round as Pillow does, and torchvision rounds tensors otherwise. These count where that happened.
    rounded: int = 0
    recoloured: int = 0

    @property
    def takes_pixel_steps(self) -> bool:
        return self.mean is None and not any(step.on_floats for step in self.steps)

    @property
    def mean_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The normalisation of each channel, on a scale of 0 to 1."""
        return ((self.mean or (0.0,)) * 3)[: self.channels], (self.std * 3)[: self.channels]

    def then(self, part: Any) -> "SoFar":
        """Returns what the parts do with this one after them. Raises `Unknown` if no step does the same."""
        try:
            require(not is_altered(part))
            return self._then(part)
        except (AttributeError, TypeError, ValueError, IndexError, BenchlibError) as error:
            raise Unknown from error  # a setting of a kind that no reader expects

    def _then(self, part: Any) -> "SoFar":
        name = known_name(part)
        if name in TO_FLOATS or name in TO_BYTES:
            if self.form != "picture":
                require(name == "ToImage" or name.startswith("Maybe"))
                return self
            return replace(self, form="floats" if name in TO_FLOATS else "bytes")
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
        after = replace(self, steps=(*self.steps, step), channels=channels)
        if self.form == "picture" or name in _EXACT:
            return after
        require(channels <= self.channels)  # which v1 and v2 do differently
        # "Nearest" takes other pixels of a tensor than of a picture.
        require("Resize" not in name or getattr(step, "interpolation", "") not in ("nearest", "lanczos"))
        require(not (self.rounded and magnifies_rounding(part)))
        recoloured = self.recoloured + isinstance(step, ColorJitter | Grayscale | Sometimes)
        require(recoloured <= _MOST_RECOLOURINGS)
        return replace(after, rounded=self.rounded + 1, recoloured=recoloured)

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
        require((branch.form, branch.channels) == (start.form, start.channels) and branch.takes_pixel_steps)
        return branch.steps

    def _chosen(self, part: Any, name: str) -> "SoFar":
        require(self.takes_pixel_steps)
        if name == "RandomApply":
            options: tuple[Steps, ...] = (self._branch(part.transforms), ())
            step: RandomApply | RandomChoice = RandomApply(options[0], float(part.p))
        else:
            options = tuple(self._branch([option]) for option in part.transforms)
            step = RandomChoice(options, part.p and floats(part.p))
        some_shape = shape_after(self.steps) or (1009, 1013)
        require(len({shape_after(option, some_shape) for option in options}) == 1)
        on_tensor = self.form != "picture" and not all(
            isinstance(s, Flip | RandomVerticalFlip) for s in chain(*options)
        )
        return replace(
            self,
            steps=(*self.steps, step),
            rounded=self.rounded + on_tensor,
            recoloured=self.recoloured + on_tensor,
        )
