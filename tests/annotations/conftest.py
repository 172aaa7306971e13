import pandas as pd
import pytest

from tests.support import real_data


@pytest.fixture(scope="session")
def coco():
    """The JSON of instances for 50 of COCO's photos."""
    return real_data("coco-50") / "annotations" / "instances_train2017.json"


@pytest.fixture(scope="session")
def camvid():
    """The arguments that load 24 street scenes with their masks."""
    return {"source": real_data("camvid") / "train", "masks": real_data("camvid") / "trainannot"}


@pytest.fixture(scope="session")
def coco_masks():
    """The arguments that load a few of COCO's photos with masks of their classes."""
    folder = real_data("coco-128")
    with_masks = sorted(path.stem for path in (folder / "masks" / "train2017").iterdir())[:12]
    rows = [(f"images/train2017/{name}.jpg", f"masks/train2017/{name}.png") for name in with_masks]
    return {"source": pd.DataFrame(rows, columns=["image", "mask"]), "root": folder, "masks": "mask"}
