import csv
import json
from functools import partial
from html.parser import HTMLParser

import pytest

import benchlib
from benchlib import BenchlibError
from benchlib.cli.main import main
from benchlib.results.style import png_of
from tests.results.test_table import case
from tests.support import ROOT

USUAL = [99, 100, 101]


def stored(folder, second, *cases, cpu="A"):
    content = {
        "format_version": 1,
        "started": f"2026-01-01T00:00:0{second}+00:00",
        "finished": True,
        "method": {},
    }
    content |= {"machine": {"cpu": cpu, "cores": 2, "gpus": []}, "libraries": {"torch": str(second)}}
    content["cases"] = [
        {"dataset": {"name": "photos", "fingerprint": "f", "samples": 9}, **one} for one in cases
    ]
    (path := folder / f"20260101-00000{second}-abcd.json").write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    ("new", "verdict", "differs", "status"),
    [
        (case("a", [79, 80, 81]), "slower", "", 1),
        (case("a", [119, 120, 121]), "faster", "", 0),
        (case("a", [94, 95, 96]), "same", "", 0),
        (case("a", [70, 80, 100]), "within noise", "", 1),
        (case("a", [20, 95, 100]), "within noise", "", 1),
        (case("a", [25, 50, 110]), "within noise", "", 1),
        (case("a", [104, 109, 120]), "within noise", "", 0),
        (case("a", [], status="skipped"), "not timed", "", 1),
        (case("a", [], status="failed"), "broken", "", 1),
        (case("a", [50, 50]), "too few repeats", "", 1),
        (case("a", [50, 50, 50], split="val"), "not comparable", "split", 1),
        (
            case("a", USUAL) | {"dataset": {"fingerprint": "other"}, "cache": "cold"},
            "not comparable",
            "data, cache",
            1,
        ),
    ],
)
def test_a_change_must_be_large_and_outside_the_noise(tmp_path, new, verdict, differs, status):
    runs = stored(tmp_path, 1, case("a", USUAL)), stored(tmp_path, 2, new)
    assert benchlib.compare(*runs)[["verdict", "differs"]].values.tolist() == [[verdict, differs]]
    assert main(["compare", *map(str, runs)]) == status  # with nothing to compare, the gate does not pass


def test_cases_pair_off_whatever_their_order(tmp_path):
    old = stored(tmp_path, 1, case("a", USUAL, split="val"), case("a", [10, 10, 10]), case("gone", USUAL))
    new = stored(
        tmp_path,
        2,
        case("a", [10, 10, 10]),
        case("a", USUAL, split="val"),
        case("a", USUAL, workers=1),
        cpu="B",
    )
    with pytest.raises(BenchlibError, match=r"cannot be ruled out:\ngone.*only in old"):
        benchlib.check_regression(old, new)
    changes = benchlib.compare(old, new)
    assert changes["verdict"].tolist() == ["same", "same", "only in new", "only in old"]
    assert (changes.attrs["same_machine"], changes.attrs["libraries"]) == (False, {"torch": ("1", "2")})


def test_a_recipe_stored_before_it_had_pad_and_rotate_is_the_same_recipe(tmp_path):
    old = ROOT / "tests" / "stored" / "v1" / "results.json"
    content = json.loads(old.read_text())
    for one in content["cases"]:
        one["settings"]["recipe"] |= {"pad": 0, "rotate": 0.0}
        one |= {"cache": "warm", "step": None, "ranks": 1}
    (tmp_path / "new.json").write_text(json.dumps(content))
    assert set(benchlib.compare(old, tmp_path / "new.json")["differs"]) == {""}


def test_all_runs_make_one_table_and_a_damaged_one_is_named(tmp_path):
    stored(tmp_path, 2, case("a", USUAL), case("b", USUAL), cpu="B")
    stored(tmp_path, 1, case("a", USUAL))
    stored(tmp_path, 3).write_text('{"format_version": 1, "ca')
    with pytest.raises(BenchlibError, match=r"000003-abcd\.json is damaged"):
        benchlib.collect_results(tmp_path)
    tidy = benchlib.collect_results(tmp_path, on_error="skip")
    assert tidy[["machine", "backend", "images_per_s"]].values.tolist() == [
        ["A, 2 cores", "a", 100], ["B, 2 cores", "a", 100], ["B, 2 cores", "b", 100],
    ]  # fmt: skip
    assert len(tidy.attrs["skipped"]) == 1


def test_names_stay_plain_text_in_exports(tmp_path):
    name = '=1+1 <script src="x"></script> $\\frac{$'
    failed = case("b", [], status="failed") | {"reason": name}
    run = stored(tmp_path, 1, case(name, USUAL) | {"dataset": {"name": name}}, failed, cpu=name)
    tidy, tags, text = benchlib.collect_results(run), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    page = benchlib.export_results([benchlib.compare(run, run), tidy], tmp_path / "report.html")
    parser.feed(page.read_text())
    assert "script" not in dict(tags)
    assert [attributes["src"][:10] for _, attributes in tags if "src" in attributes] == ["data:image"] * 2
    assert name in text
    with benchlib.export_results(tidy, tmp_path / "all.csv").open() as file:
        assert next(csv.DictReader(file))["dataset"] == f"'{name}"


@pytest.mark.parametrize("name", ["labels.csv", "index.html"])
def test_an_export_replaces_only_an_earlier_export(tmp_path, name):
    table = benchlib.read_results(stored(tmp_path, 1, case("a", USUAL)))
    (dest := tmp_path / name).write_text("image,status\n1.jpg,ok\n")
    with pytest.raises(BenchlibError, match="overwrite=True"):
        benchlib.export_results(table, dest)
    assert dest.read_text() == "image,status\n1.jpg,ok\n"
    benchlib.export_results(table, dest, overwrite=True)
    assert "1.jpg" not in benchlib.export_results(table, dest).read_text()


def test_the_gate_fails_when_most_cases_are_newly_skipped(tmp_path):
    old = stored(
        tmp_path, 1, *(case(f"c{n}", USUAL) for n in range(15)), case("absent", [], status="skipped")
    )
    skipped = [case(name, [], status="skipped") for name in [*(f"c{n}" for n in range(1, 15)), "absent"]]
    with pytest.raises(BenchlibError, match="cannot be ruled out") as caught:
        benchlib.check_regression(old, stored(tmp_path, 2, case("c0", USUAL), *skipped))
    assert str(caught.value).count("not timed") == 14
    assert benchlib.check_regression(old, old)["verdict"].tolist() == ["same"] * 15 + ["not timed"]


def test_a_name_with_dollars_stays_text_in_every_plot(tmp_path):
    cases = [case("$\\bad{$", USUAL, workers=workers) for workers in (1, 2)]
    table = benchlib.read_results(stored(tmp_path, 1, *cases))
    for plot in (benchlib.plot_scaling, benchlib.plot_throughput, benchlib.plot_samples):
        assert png_of(partial(plot, table), 4).startswith(b"\x89PNG")
