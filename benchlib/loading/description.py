"""`loader.steps`: what is done to each image, and what does it."""

from collections import Counter

from benchlib.loading.settings import Settings
from benchlib.transforms.reading.own_code import name_of

OWN_CODE = "your code"


class StepList(tuple[str, ...]):
    """A line for each step."""

    def __repr__(self) -> str:
        return "\n".join(self)


def describe(settings: Settings, compiles: bool) -> StepList:
    how = "compiled" if compiles else OWN_CODE if settings.users else "torchvision"
    recipe, own, lines = settings.recipe, settings.own_code, list[str]()
    normalises = not own and settings.dtype != "uint8" and bool(recipe or not settings.bands)
    first_view = 1
    for steps, count in Counter(settings.views).items():
        numbers = f"view {first_view}" if count == 1 else f"views {first_view} to {first_view + count - 1}"
        start, first_view = f"{numbers}: " * (len(settings.views) > 1), first_view + count
        names = [str(step) for step in steps if not step.on_floats]
        names += [f"Normalize(mean={recipe.mean}, std={recipe.std})" if recipe else "ToTensor()"] * normalises
        lines += [f"{start}{name}: {how}" for name in (*names, *(step for step in steps if step.on_floats))]
    lines += [f"{name_of(part)}: {OWN_CODE}" for part in (own.rest if own else ())]
    if own and compiles and len(own.rest) > 1:
        lines.append(
            "Of those, torchvision's steps without chance run compiled where they get an 8-bit image."
        )
    if own and own.disagrees:
        lines.append(f"{own.stopped_at} is not compiled, since it gave other pixels than the compiled step.")
    if recipe and settings.mixes:
        alphas = {"MixUp": recipe.mixup, "CutMix": recipe.cutmix}
        mixing = " or ".join(f"{name}(alpha={alpha})" for name, alpha in alphas.items() if alpha)
        lines.append(f"{mixing}: compiled, on the batch")
    if settings.batch_transform:
        lines.append(f"{name_of(settings.batch_transform)}: {OWN_CODE}, on the batch")
    return StepList(lines)
