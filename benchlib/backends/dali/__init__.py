"""The `dali-cpu` and `dali-gpu` backends."""

from dataclasses import replace

from benchlib.loading.backend import Backend
from benchlib.transforms import geometry
from benchlib.transforms.chance import RandomChoice
from benchlib.transforms.changes import MOVES, Change
from benchlib.transforms.colour import GaussianBlur
from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.steps import Shape, Step, Steps


def _runs(step: Step, shape: Shape | None) -> bool:
    """Returns whether DALI can run a step that is not the first.

    It turns hues otherwise, and has no bicubic warp.
    """
    match step:
        case geometry.Flip() | geometry.RandomVerticalFlip() | GaussianBlur():
            return True
        case Change(what) if what not in MOVES:
            return what != "hue" and not what.startswith("hsv")
        case Change() | geometry.RandomAffine():
            return bool(shape) and step.interpolation in ("nearest", "bilinear") and len({*step.fill}) == 1
        case geometry.RandomCrop(size, padding, fill, mode):
            padded = geometry.Pad(padding).shape_after(shape)
            fits = padded and all(
                have >= need for have, need in zip(padded, geometry.sides(size), strict=True)
            )
            return bool(fits) and mode == "constant" and len({*fill}) == 1
        case RandomErasing():
            return bool(shape) and step.noise == "none" and step.counts == (1,)
        case RandomChoice(options):
            return all(_runs(part, shape) and part.shape_after(shape) == shape for o in options for part in o)
    simpler = step.simpler()
    return simpler is not None and all(_runs(part, shape) for part in simpler)


def opens(step: Step) -> bool:
    """Returns whether a step can come first, and resize the decoded image."""
    sized = isinstance(step, geometry.RandomResizedCrop | geometry.ResizedCentreCrop | geometry.Resize)
    return (
        sized
        and step.shape_after(None) is not None
        and vars(step)["interpolation"] not in ("random", "lanczos")
    )


def _first_unsupported(steps: Steps) -> Step | None:
    shape = None
    for number, step in enumerate(steps):
        if not ((number == 0 and opens(step)) or _runs(step, shape)):
            return step
        shape = step.shape_after(shape)
    return None


DALI_CPU = Backend(
    "dali-cpu",
    f"{__name__}.loader:DaliLoader",
    ("files",),
    first_unsupported=_first_unsupported,
    takes_any_batches=False,
    requires="nvidia.dali",
    install="pip install nvidia-dali-cuda120",
)
DALI_GPU = replace(DALI_CPU, name="dali-gpu", loader=f"{__name__}.loader:DaliGpuLoader", needs_cuda=True)
