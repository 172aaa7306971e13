import shutil

import pytest
from PIL import Image

from tests.support import real_data


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """The paths of 16 real photos. Some are turned by EXIF, gray, progressive, CMYK or a PNG."""
    folder, kinds = tmp_path_factory.mktemp("photos"), real_data("image-kinds")
    plain = sorted(real_data("imagenet-300").glob("*/*.JPEG"))[:9]
    odd = ["exif/Portrait_3.jpg", "exif/Portrait_6.jpg", "jpeg/pil_sample_cmyk.jpg"]
    paths = [shutil.copy(path, folder) for path in (*plain, *(kinds / name for name in odd))]
    with Image.open(plain[0]) as picture:
        picture.convert("L").save(folder / "gray.jpg", quality=90)
        picture.save(folder / "restarts.jpg", restart_marker_blocks=7)
        picture.save(folder / "progressive.jpg", progressive=True)
        picture.save(folder / "lossless.png")
    return [
        *map(str, paths),
        *(str(folder / name) for name in ("gray.jpg", "restarts.jpg", "progressive.jpg", "lossless.png")),
    ]
