"""The table of the kinds of target that are annotations. A new one is a module and a line here."""

from typing import NamedTuple

from benchlib.data.annotations.cells import CAPTIONS, MASK_FILES, OBJECTS


class AnnotatedKind(NamedTuple):
    """A value of `target=`, for targets that are no single row of numbers."""

    read_from: tuple[str, ...]  # what a source's cells may hold for it
    # For one that follows the image's crops and flips: "module:Class" of its `GeometricTarget`.
    follows_with: str | None


ANNOTATED_KINDS = {
    "boxes": AnnotatedKind((OBJECTS,), "benchlib.loading.annotated.objects:Boxes"),
    "instances": AnnotatedKind((OBJECTS,), "benchlib.loading.annotated.objects:Instances"),
    "mask": AnnotatedKind((MASK_FILES, OBJECTS), "benchlib.loading.annotated.masks:Mask"),
    "text": AnnotatedKind((CAPTIONS,), None),
}


def kinds_read_from(holding: str) -> list[str]:
    """Returns the kinds of target that such cells give. The first is the usual one."""
    return [name for name, kind in ANNOTATED_KINDS.items() if holding in kind.read_from]
