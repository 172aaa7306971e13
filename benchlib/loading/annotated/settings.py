"""What a source's masks, objects or captions decide about a loader's settings."""

from dataclasses import replace
from typing import Any

from benchlib.base.errors import BenchlibError
from benchlib.data.not_pictures import no_pictures
from benchlib.data.samples import Samples
from benchlib.data.targets import Targets
from benchlib.loading.annotated.example import geometric_target
from benchlib.loading.settings import Settings
from benchlib.transforms.paired import PAIRED_RECIPES, PairedTransform
from benchlib.transforms.recipe import resolve_recipe


def is_paired_recipe(recipe: Any) -> bool:
    return isinstance(recipe, str) and recipe.lower() in PAIRED_RECIPES


def _paired(settings: Settings, targets: Targets, recipe: Any, image_size: Any) -> PairedTransform:
    if settings.users:
        if recipe is not None or image_size is not None:
            raise BenchlibError("With masks or objects, transform does all. Leave out recipe and image_size.")
        return PairedTransform(transform=settings.users.whole)
    if recipe is None:
        recipe = geometric_target(targets).usual_recipe
    if not is_paired_recipe(recipe) and recipe != "none":
        raise BenchlibError(
            f"That recipe changes only the image, so its annotations would not fit. Give one of "
            f"{', '.join(PAIRED_RECIPES)} or none, or a v2 transform."
        )
    return PairedTransform.named(recipe.lower(), image_size)


def for_targets(settings: Settings, source: Samples, recipe: Any, image_size: Any) -> Settings:
    """Returns the settings for the source's kind of target, given the user's `recipe` and `image_size`."""
    targets = source.targets
    if targets.annotations and not source.are_pictures:
        raise no_pictures(source, f"target={targets.kind!r}")
    if targets.follow_geometry:
        return replace(
            settings, paired=_paired(settings, targets, recipe, image_size), users=None, recipe=None
        )
    if is_paired_recipe(recipe) or settings.group_by_aspect:
        asked = f"recipe={recipe!r}" if is_paired_recipe(recipe) else "group_by_aspect"
        raise BenchlibError(
            f"{asked} is for masks or objects, and {source.path} has none. Give masks=, or annotations."
        )
    if targets.kind != "text":
        return settings
    if settings.recipe and settings.recipe.mixes:
        raise BenchlibError("Captions cannot be mixed. Give a recipe with mixup=0 and cutmix=0.")
    if recipe is None and not settings.users:
        settings = replace(settings, recipe=resolve_recipe("clip", image_size))
    return replace(
        settings, gives_captions=True, caption_transform=settings.target_transform, target_transform=None
    )
