"""Runs the Python in the README and the manual, page by page, and follows their links."""

import io
import re
from functools import partial, partialmethod

import h5py
import numpy as np
import pandas
import PIL.Image
import pytest
import torch
from torchvision import datasets, transforms

import benchlib
from benchlib.advice.remedies import SETTINGS
from benchlib.loading.registry import BACKENDS
from benchlib.watching.report import Report
from tests.named_files import write_small_datasets
from tests.regression.test_split import write
from tests.support import ROOT, real_data

PAGES = [ROOT / "README.md", ROOT / "results" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(page, even_tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(even_tree)
    benchlib.convert("photos", "old.h5", size=8)
    write(tmp_path / "data.h5", X=np.arange(2000.0).reshape(-1, 2), Y=np.arange(1000.0))
    write(tmp_path / "bands.h5", x=np.ones((6, 12, 12, 5), "f4"), label=np.arange(6) % 2)
    files = [path.relative_to(even_tree) for path in sorted(even_tree.glob("*/*"))]
    rows = [f"{file},{file.parent},{number / 2},{number // 2}" for number, file in enumerate(files)]
    (tmp_path / "train.csv").write_text("\n".join(["file,species,weight,patient", *rows]))
    write_small_datasets(tmp_path / "data")
    if page.name == "annotations.md":
        (tmp_path / "coco").symlink_to(real_data("coco-50"))
        (tmp_path / "streets").mkdir()
        (tmp_path / "streets" / "images").symlink_to(real_data("camvid") / "train")
        (tmp_path / "streets" / "masks").symlink_to(real_data("camvid") / "trainannot")
    for name in ("run", "measure", "diagnose"):
        monkeypatch.setattr(benchlib, name, partial(getattr(benchlib, name), repeats=1, seconds=0.01))
    monkeypatch.setattr(Report, "diagnose", partialmethod(Report.diagnose, repeats=1, seconds=0.01))
    monkeypatch.setattr(benchlib, "recommend", partial(benchlib.recommend, budget_s=0.5))
    monkeypatch.setattr("benchlib.advice.own_loader.SETTINGS", SETTINGS[:1])
    monkeypatch.setitem(BACKENDS, "threads", BACKENDS["pytorch"])  # so that it is removed afterwards
    dataset = datasets.ImageFolder("photos", transforms.PILToTensor())
    names = {
        "benchlib": benchlib,
        "torch": torch,
        "h5py": h5py,
        "io": io,
        "pandas": pandas,
        "PIL": PIL,
        "device": "cpu",
    }
    names |= {"my_dataset": dataset, "my_loader": torch.utils.data.DataLoader(dataset, batch_size=8)}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    if "table" in names:
        assert set(names["table"]["status"]) == {"ok"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
