"""What people see: cell values, pictures, the explore panel, and the choice of runs."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pycocotools.coco import COCO
from torchvision import transforms

import benchlib
from benchlib import notebook
from benchlib.base import display
from benchlib.base.signatures import defaults
from benchlib.data.formats.hdf5.write import Hdf5Storage
from benchlib.data.formats.source import open_source
from benchlib.loading.registry import BACKENDS
from benchlib.notebook import formats, stored_runs
from benchlib.notebook.explore import Explorer
from benchlib.notebook.sampling import report
from benchlib.notebook.survey import survey
from benchlib.order.spread import spread, spread_over_landmarks
from benchlib.results import summary
from benchlib.results.compare import DEFAULTS
from tests.results.test_table import case
from tests.support import ROOT, eventually, put, real_data, table_from

NAME = "<script>$a$</script>"


def test_a_table_shows_as_a_report_and_stays_a_dataframe():
    table = table_from([case(NAME, [200, 210]), case("hdf5", [], status="failed")])
    shown = table._repr_html_()
    assert "&lt;script&gt;" in shown
    assert "<script>" not in shown
    assert "failed: hdf5" in shown
    assert type(table[:1]) is type(pickle.loads(pickle.dumps(table))) is pd.DataFrame
    table["mine"] = 1
    assert "mine" in table._repr_html_()


def test_a_wide_table_is_cut_into_several_that_name_their_rows():
    wide = pd.DataFrame({"case": ["a"], **{f"column{n}": [str(n)] for n in range(30)}})
    parts = display.tables(wide).split("</table>")[:-1]
    assert len(parts) > 2
    assert all(">case<" in part for part in parts)
    assert all(sum(f">{name}<" in part for part in parts) == 1 for name in wide.columns[1:])


def test_verdicts_and_inspections_show_their_findings(tree, broken):
    assert "right batches" in benchlib.verify(tree, image_size=16, seconds=1)._repr_html_()
    assert "Wrong: " in benchlib.verify(tree, fault="bgr", seconds=1, **broken)._repr_html_()
    assert "23 in 3 classes" in benchlib.inspect(tree)._repr_html_()


@pytest.mark.parametrize("length", [8, 9, 40, 251, 499, 5000])
def test_every_sample_of_a_source_has_its_landmarks(length):
    for count in (32, 70, 250):
        indices = spread_over_landmarks(length, count)
        assert len(set(indices.tolist())) == min(count, length)
        assert length - count in range(1, 8) or np.array_equal(
            indices[spread(len(indices), 8)], spread(length, 8)
        )


def test_every_backend_shows_the_same_samples(varied_tree):
    options = {"image_size": 16, "recipe": benchlib.Recipe(scale=None, flip=0), "workers": 0, "seconds": 1}
    first, *others = (
        benchlib.verify(varied_tree, **options, **own).first_images.astype(float)
        for own in (
            {"backend": "pytorch"},
            {"backend": "native", "encoding": "raw", "preshuffle": True, "samples": 40},
            {"backend": "webdataset", "samples": 70},
        )
    )
    assert all(np.abs(first - other).mean() < 3 for other in others)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"transform": transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])}, 2),
        ({"recipe": "simclr", "image_size": 16}, 4),
        ({"backend": "hdf5", "split": "train", "recipe": benchlib.Recipe(size=16, scale=None, flip=0)}, 2),
    ],
)
def test_batches_are_drawn_beside_torchvisions(tree, options, rows):
    pictures = np.array(
        [image.get_array() for image in benchlib.plot_batches(tree, count=4, **options).images]
    )
    assert pictures.shape == (4 * rows, 16, 16, 3)
    if rows == 2:
        assert np.abs(pictures[:4] - pictures[4:]).mean() < 4 / 255
        assert (255 * pictures[:4, ..., 0].mean((1, 2))).tolist() == pytest.approx([15, 85, 165, 235], abs=3)


def test_one_repeat_or_one_seed_is_too_few_to_tell():
    found = " ".join(summary.conclusion(table_from([case("native", [200]), case("hdf5", [190])])))
    assert found.count("too few to tell") == 2
    assert "`seconds`" not in found
    errors = pd.DataFrame({"method": ["natural", "flat"], "seed": 0, "common": [1, 2], "rare": [2, 1]})
    assert "too few to tell" in report.plot_errors(errors).get_title("left")


def test_the_defaults_that_compare_knows_are_the_real_ones():
    real = {"exif": True, "size": "auto", "with_index": False, "sampling": "shuffle"}
    options = [vars(BACKENDS[name].options()) for name in ("native", "hdf5", "ffcv", "webdataset")]
    for known in (defaults(benchlib.load), vars(Hdf5Storage()), *options):
        real = known | real
    assert {name: real[name] for name in DEFAULTS} == DEFAULTS


@pytest.fixture
def runs(tmp_path):
    """Four runs, of which the last was stopped. The second gives an option at its default."""
    content = json.loads((ROOT / "tests" / "stored" / "v1" / "results.json").read_text())
    for day in (1, 2, 3, 4):
        cases = [
            c | {"options": c["options"] | {"on_error": "raise"} if day == 2 else c["options"]}
            for c in content["cases"]
        ]
        run = content | {"started": f"2026-01-0{day}T00:00:00+00:00", "finished": day < 4, "cases": cases}
        put(tmp_path / "results" / f"2026010{day}-000000-abcd.json", json.dumps(run).encode())
    return benchlib.collect_results(tmp_path / "results")


@pytest.mark.parametrize(
    ("old", "new", "days"), [(0, 0, [2, 3]), (1, 0, [1, 3]), (0, 2, [1, 2]), (4, 1, [1, 4]), (0, 1, [1, 1])]
)
def test_runs_are_chosen_by_id_with_the_old_one_first(runs, old, new, days):
    ids = [(day and f"2026010{day}-000000-abcd") or None for day in (old, new)]
    assert [int(Path(path).name[7]) for path in stored_runs.two_runs(runs, *ids)] == days


def test_runs_pair_up_whatever_defaults_they_name_and_stopped_ones_are_marked(
    runs, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    changes = benchlib.compare("20260101-000000-abcd", "20260102-000000-abcd")
    assert changes["verdict"].tolist() == ["too few repeats", "not timed"]
    monkeypatch.setenv("BENCHLIB_PRINT", "1")
    stored_runs.show_runs(runs)
    assert "1 of 2, stopped" in capsys.readouterr().out
    with pytest.raises(benchlib.BenchlibError, match="none of the runs: 20260101"):
        stored_runs.two_runs(runs, "gone", None)


def explorer(source, tmp_path, **changes):
    given = {"source": str(source), "backend": "pytorch", "workers": 0, "batch_size": 8, "repeats": 1}
    return Explorer(
        given
        | {"sample": 100, "seconds": 0.01, "max_images": 100, "results_dir": tmp_path / "results", **changes}
    )


def test_the_panel_says_what_failed_and_what_was_left_out(tree, tmp_path):
    put(shutil.copytree(tree, tmp_path / "odd") / "ant" / "bad.jpg", b"no image")
    panel = explorer(tmp_path / "odd", tmp_path)
    for button, status in (
        ("Show dataset", "Done, with 1 bad file."),
        ("Run", "Nothing was timed: 2 cases failed."),
    ):
        panel.press(button)
        assert panel.status.value == status
    panel.controls["on_error"].value = "skip"
    panel.press("Run")
    assert panel.status.value == "Done, with 1 file left out."


def test_the_panel_shows_an_unlabelled_folder_with_progress(tmp_path):
    Image.new("RGB", (9, 9)).save(picture := io.BytesIO(), "PNG")
    panel, said = explorer(put(tmp_path / "loose" / "a.png", picture.getvalue()).parent, tmp_path), []
    panel.status.observe(lambda change: said.append(change["new"]), "value")
    panel.controls["unlabelled"].value = True
    panel.press("Show dataset")
    assert "1 image in 1 class" in panel.pages.children[1].children[0].value
    assert "1 of 1: decoding" in said


def test_a_new_panel_stops_the_run_of_the_one_before(tree, tmp_path):
    first = explorer(tree, tmp_path, repeats=10_000)
    first.buttons["Run"].click()
    assert eventually(lambda: " of " in first.status.value)
    assert "has been stopped" in explorer(tree, tmp_path).status.value
    assert first.status.value.startswith("Stopped")
    assert not benchlib.read_results(tmp_path / "results").attrs["finished"]


def test_the_choice_of_a_format_follows_from_the_rates():
    rates = {"warm": [100, 101, 99], "cold": [60, 100, 98], "remote": [20, 90, 88]}
    ranges = {
        f"{name}{end}": np.add(values, step)
        for name, values in rates.items()
        for end, step in (("_low", -1), ("_high", 1))
    }
    about = {
        "disk_bytes": 1e6,
        "convert_s": [0, 2, 3],
        "shuffle_quality": 1,
        "remote_quality": [1, 0.5, 1],
        "repeats": 3,
    }
    table = pd.DataFrame(rates | ranges | about, ["files", "tar", "beton"])
    table.attrs["emulated"], table.loc["files", "remote_high"] = True, 95  # in one lucky repeat
    warm, _, remote, *_, choice = formats.conclusion(table)
    assert "no format is clearly faster" in warm
    assert "(emulated), tar, beton lead with up to 90 images/s, 4.5x as fast as files" in remote
    assert choice == "On local disk, store this dataset as tar. In a bucket, store it as tar."


@pytest.mark.parametrize("target", ["boxes", "mask", "text"])
def test_the_panel_takes_annotated_data(tmp_path, target):
    kind = "captions" if target == "text" else "instances"
    source = real_data("coco-50") / "annotations" / f"{kind}_train2017.json"
    options = {"backend": ["native"], "workers": 1, "target": target, "batch_size": 2}
    panel = explorer(source, tmp_path, sample=4, max_images=8, **options)
    for button in ("Show dataset", "Compare pixels", "Run"):
        panel.press(button)
        assert panel.status.value.startswith("Done")
        assert "failed" not in panel.status.value
    assert set(panel.table["samples_used"]) == {4}


def test_the_survey_counts_the_images_of_each_class_as_pycocotools_does():
    path = real_data("coco-50") / "annotations" / "instances_train2017.json"
    counts, coco = survey(open_source(path), 50).class_counts, COCO(path)
    assert counts.to_dict() == {
        coco.cats[n]["name"]: len(set(ids)) for n, ids in coco.catToImgs.items() if ids
    }


def test_a_palette_is_typed_as_json_and_is_one_case(tmp_path):
    for name, colour in (("images", "gray"), ("masks", "red")):
        (tmp_path / name).mkdir()
        for number in range(4):
            Image.new("RGB", (20, 20), colour).save(tmp_path / name / f"{number}.png")
    given = notebook.parameters(masks=tmp_path / "masks", palette="[[0, 0, 0], [255, 0, 0]]")
    assert "4 images with masks" in notebook.describe_source({"source": tmp_path / "images", **given})
    table = benchlib.run(
        tmp_path / "images", backend="native", encoding=None, workers=1, image_size=16, repeats=1,
        seconds=0.01, results_dir=tmp_path, **given,
    )  # fmt: skip
    assert list(table["status"]) == ["ok"]
