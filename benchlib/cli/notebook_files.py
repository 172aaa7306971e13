"""Copies the notebooks out of the package, with the manual that they link to."""

from pathlib import Path

from benchlib.base.errors import BenchlibError
from benchlib.base.system import atomic

MANUAL = "benchlib-manual"


def _home(name: str) -> Path:
    """Returns the folder of that name in an installed package, or else in the checkout."""
    package = Path(__file__).parents[1]
    return package / f"_{name}" if (package / f"_{name}").is_dir() else package.parent / name


def copy_notebooks(folder: Path, overwrite: bool) -> list[Path]:
    """Returns the notebooks' paths. Links between them and the manual are changed to fit."""
    notebooks = {
        folder / path.name: path.read_bytes().replace(b"](../docs/", f"]({MANUAL}/".encode())
        for path in sorted(_home("notebooks").glob("*.ipynb"))
    }
    pages = {
        folder / MANUAL / path.name: path.read_bytes().replace(b"](../notebooks/", b"](../")
        for path in sorted(_home("docs").iterdir())
        if path.suffix in (".md", ".png")
    }
    changed = [str(dest) for dest, data in notebooks.items() if dest.exists() and dest.read_bytes() != data]
    if changed and not overwrite:
        raise BenchlibError(
            f"These exist and differ: {', '.join(changed)}. To replace them, pass --overwrite."
        )
    for dest, data in (notebooks | pages).items():
        with atomic(dest) as unfinished:
            unfinished.write_bytes(data)
    return list(notebooks)
