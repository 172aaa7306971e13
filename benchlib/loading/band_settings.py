"""What only the data decides about a loader's settings: whether it holds pictures, or other values."""

from dataclasses import replace

from benchlib.base.errors import BenchlibError
from benchlib.data.not_pictures import describe_values
from benchlib.data.samples import Samples
from benchlib.loading.settings import Settings
from benchlib.transforms import geometry
from benchlib.transforms.chance import RandomApply, RandomChoice
from benchlib.transforms.steps import Step, Steps


def _first_for_pictures_only(steps: Steps) -> Step | None:
    for step in steps:
        if isinstance(step, RandomApply | RandomChoice):
            options = step.options if isinstance(step, RandomChoice) else (step.steps,)
            if any(map(_first_for_pictures_only, options)):
                return step
        elif type(step).__module__ != geometry.__name__ and not step.on_floats:
            return step
    return None


def suited(settings: Settings, source: Samples, recipe_given: bool) -> Settings:
    recipe, bands = settings.recipe, source.channels
    if source.are_pictures or settings.bands:
        if recipe and recipe.channels not in (1, 3) and source.are_pictures:
            raise BenchlibError(f"Pictures have 1 or 3 channels, but mean and std have {recipe.channels}.")
        return settings
    holds = describe_values(source)
    if settings.dtype == "uint8":
        raise BenchlibError(f"{holds}, which are delivered as floats. Leave out dtype='uint8'.")
    if source.are_features and (settings.users or (recipe_given and recipe)):
        raise BenchlibError(f"{holds}, and a recipe or a transform is for images. Use batch_transform.")
    if settings.users:
        mixing = recipe if recipe and recipe.mixes else None
        return replace(settings, bands=bands, users=settings.users.for_bands(), recipe=mixing)
    if not recipe_given or recipe is None:
        return replace(settings, bands=bands, recipe=None)
    if recipe.channels not in (1, bands):
        raise BenchlibError(
            f"{holds}. Give a Recipe whose mean and std have a number for each band, in the data's own "
            "units, "
            "or recipe='none' for the stored values."
        )
    if step := next(filter(None, map(_first_for_pictures_only, settings.views)), None):
        raise BenchlibError(f"{holds}, and the step {step} is for pictures. Leave it out.")
    return replace(settings, bands=bands)
