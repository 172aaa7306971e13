import json
import re

import matplotlib.pyplot as plt
import pytest

import benchlib
from benchlib import BenchlibError
from benchlib.results import summary
from benchlib.results.records import CaseResult
from benchlib.results.store import default_folder
from benchlib.results.table import median_interval
from tests.support import ROOT, table_from


def case(backend, rates, workers=2, other_cpu_s=0.0, status="ok", split="train", **options):
    repeats = [
        {
            "images": 2 * rate,
            "elapsed_s": 2.0,
            "waits_s": [0.01] * 49 + [0.5],
            "cpu_s": 4.0,
            "other_cpu_s": other_cpu_s,
            "peak_memory_bytes": 1e6 * rate,
            "setup_s": 1.0,
            "first_batch_s": 3.0,
        }
        for rate in rates
    ]
    settings = {"workers": workers, "split": split}
    fixed = {"reads": "original files", "convert_s": 0.0, "reason": "" if status == "ok" else "why"}
    return {
        "backend": backend,
        "options": options,
        "settings": settings,
        "status": status,
        "repeats": repeats,
        **fixed,
    }


@pytest.fixture
def table():
    return table_from(
        [
            case("pytorch", [99, 100, 104], variant="textbook"),
            case("pytorch", [50, 50, 50], workers=1, variant="textbook"),
            case("hdf5", [400, 390, 700]),
            case("hdf5", [250, 250, 250], workers=1, other_cpu_s=2.0),
            case("ffcv", [9000, 9000], status="failed"),
        ]
    )


def test_bytes_that_were_read_a_window_early_do_not_change_the_amplification():
    stored = case("hdf5", [32, 32, 64]) | {
        "format": "hdf5",
        "disk_bytes": 13_000,
        "dataset": {"samples": 130},
    }
    for repeat, images_read in zip(stored["repeats"], [48, 48, 160], strict=True):
        repeat["read_bytes"] = 100 * images_read
    assert table_from([stored])["read_amplification"].item() == 1


def test_figures_follow_from_the_raw_timings(table):
    row = table.loc[0]
    assert row[["images_per_s", "images_per_s_low", "images_per_s_high"]].tolist() == [100, 99, 104]
    assert row[["wait_p50_ms", "wait_p99_ms", "cpu_s_per_image", "peak_memory_mb"]].tolist() == [
        10,
        500,
        0.02,
        104,
    ]
    assert table["noisy"].tolist() == [
        True,
        False,
        True,
        True,
        False,
    ]  # by their ratios, and by other CPU use


def test_speedup_is_over_the_baseline_with_as_many_workers(table):
    assert table["speedup"][:4].tolist() == [1, 1, 4, 5]


def test_a_failed_case_has_no_rank_and_no_figure(table):
    assert table["rank"][:4].tolist() == [3, 4, 1, 2]
    assert table.loc[4, ["rank", "images_per_s", "speedup"]].isna().all()
    assert summary.not_timed(table) == ["failed: ffcv on original files: why"]


def test_other_workloads_are_neither_ranked_together_nor_compared():
    table = table_from(
        [
            case("pytorch", [100], variant="textbook"),
            case("hdf5", [50], split="val"),
            case("hdf5", [9], transform="mine"),
        ]
    )
    assert table["rank"].tolist() == [1, 1, 1]
    assert table["speedup"][1:].isna().all()


@pytest.mark.parametrize(
    "other", [{"batch_size": 8}, {"shuffle": False}, {"copy": False}, {"dtype": "uint8"}]
)
def test_ranks_titles_and_comparisons_agree_on_what_the_same_work_is(other):
    cases = [case("a", [99, 100, 101]), case("b", [49, 50, 51]), case("c", [899, 900, 901])]
    cases[2]["settings"] |= other
    assert table_from(cases)["rank"].tolist() == [1, 2, 1]
    assert summary.headline(table_from(cases)).startswith("a on original files is fastest")
    first, _, last = (CaseResult.from_json(one).workload for one in cases)
    assert first.differences(last) == list(other)


@pytest.mark.parametrize(("count", "ranks"), [(2, (1, 2)), (8, (1, 8)), (9, (2, 8)), (20, (6, 15))])
def test_the_interval_is_the_sign_tests(count, ranks):
    assert median_interval(list(range(count, 0, -1))) == ranks


def test_a_winner_is_named_only_when_clear(table):
    assert re.match(
        r"hdf5 on original files is fastest: 400 images/s, 4.00x \(.* to .*\)", summary.headline(table)
    )
    assert "too close to call" in summary.headline(
        table_from([case("a", [90, 100, 110]), case("b", [95, 85, 80])])
    )
    assert "single repeat" in summary.headline(table_from([case("a", [100]), case("b", [80])]))


def test_plots_show_the_tables_figures_and_what_is_read(table):
    ax = plt.subplots()[1]
    assert benchlib.plot_throughput(table, ax) is ax
    assert [bar.get_width() for bar in ax.patches] == [400, 100]
    assert {"original files" in tick.get_text() for tick in ax.get_yticklabels()} == {True}
    assert "failed" in [text.get_text() for text in ax.texts]
    scaling = benchlib.plot_scaling(table)
    assert [list(lines[0].get_ydata()) for lines in scaling.containers] == [[250, 400], [50, 100]]
    assert scaling.get_title("left") == "Going from 1 to 2 workers gives 1.6x to 2.0x"
    plt.close("all")


@pytest.mark.parametrize("plot", [benchlib.plot_throughput, benchlib.plot_scaling, benchlib.plot_samples])
def test_plots_draw_when_nothing_was_timed(plot):
    ax = plot(table_from([case("ffcv", [], status="skipped")]))
    ax.figure.canvas.draw()
    assert ax.get_title("left").startswith("No ")
    plt.close("all")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "cas', "damaged"),
        ('{"format_version": 1, "cases": [{}]}', "damaged"),
        ("[]", "not a results file"),
        ('{"format_version": 99}', "Upgrade benchlib"),
    ],
)
def test_a_bad_results_file_is_named(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(BenchlibError, match=f"run.json.*{message}"):
        benchlib.read_results(tmp_path / "run.json")


def test_the_reference_run_gives_the_figures_in_the_manual_and_the_readme():
    manual, readme = ((ROOT / name).read_text() for name in ("docs/benchmarks.md", "README.md"))
    (file,) = [file for file in (ROOT / "results").glob("*/2*.json") if file.stem in manual]
    assert json.loads(file.read_text())["finished"]
    table = summary.ranked(benchlib.read_results(file))
    for rate in table["images_per_s"]:
        assert f"| {rate:,.0f} |" in manual
    for row in table[table["original_pixels"] & (table["speedup"] != 1)].iloc:
        assert "| {speedup:.2f}x ({speedup_low:.2f} to {speedup_high:.2f}) |".format(**row) in readme


def test_own_results_go_to_one_ignored_folder_from_anywhere_in_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT / "notebooks")
    assert default_folder() == ROOT / "results" / "local"
    assert "/results/local/" in (ROOT / ".gitignore").read_text()
    monkeypatch.chdir(tmp_path)
    assert default_folder() == tmp_path / "results" / "local"
