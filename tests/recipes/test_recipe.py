import pytest

from benchlib import BenchlibError, Recipe
from benchlib.transforms.recipe import resolve_recipe


def test_the_imagenet_recipe():
    recipe = resolve_recipe("imagenet", None)
    assert (recipe.size, recipe.short_side, recipe.flip) == (224, 256, 0.5)
    assert (recipe.scale, recipe.ratio) == ((0.08, 1), (3 / 4, 4 / 3))
    assert (recipe.mean, recipe.std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert resolve_recipe(None, 160).short_side == 182


@pytest.mark.parametrize(
    "change",
    [
        {"size": 0},
        {"size": 2.5},
        {"scale": (1, 0.5)},
        {"flip": 2},
        {"std": (1, 0, 1)},
        {"mean": 0.5},
        {"ratio": "ab"},
    ],
)
def test_a_bad_value_is_named(change):
    with pytest.raises(BenchlibError, match=next(iter(change))):
        Recipe(**change)
