"""`make test-browser`: clicks through the notebooks in real JupyterLab, in headless Chromium."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

import benchlib
from benchlib.cli.notebook_files import copy_notebooks
from tests.support import ROOT, eventually, put, write_coded_tree

pytestmark = pytest.mark.timeout(900)
SHOTS = ROOT / "build" / "screenshots"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
def lab(tmp_path):
    copy_notebooks(tmp_path, overwrite=False)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port, token = free.getsockname()[1], secrets.token_hex()
    flags = [
        "--allow-root",
        "--no-browser",
        "--ip=127.0.0.1",
        f"--port={port}",
        f"--IdentityProvider.token={token}",
    ]
    flags += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    environment = {**os.environ, "JUPYTER_CONFIG_DIR": str(tmp_path / ".jupyter")}

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags], cwd=tmp_path, env=environment
    ) as server:
        try:
            assert eventually(listening, 60)
            yield (
                lambda name: f"http://127.0.0.1:{port}/lab/workspaces/{name}/tree/{name}.ipynb?token={token}"
            )
        finally:
            server.terminate()


@pytest.fixture
def open_page(lab, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "chromium is not on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        expect.set_options(timeout=180_000)

        def opened(name, theme="Light", height=2600):
            settings = tmp_path / ".jupyter/lab/user-settings/@jupyterlab/apputils-extension"
            put(
                settings / "themes.jupyterlab-settings", json.dumps({"theme": f"JupyterLab {theme}"}).encode()
            )
            page = browser.new_page(viewport={"width": 1280, "height": height})
            page.goto(lab(name))
            return page

        yield opened
        browser.close()


def run_all(page):
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_role("menuitem", name="Run All Cells", exact=True).click()


def assert_every_column_is_in_sight(page):
    overflows = page.locator(".jp-OutputArea table").evaluate_all(
        "tables => tables.map(t => t.getBoundingClientRect().right - "
        "t.closest('.jp-OutputArea').getBoundingClientRect().right)"
    )
    assert overflows
    assert max(overflows) <= 0


def test_runs_from_start_to_stop_and_their_comparison(open_page, tmp_path, varied_tree):
    run_all(page := open_page("explore"))
    panel = page.locator(".jp-OutputArea-output.widget-vbox, .jp-OutputArea-output > .widget-vbox").last
    expect(panel.get_by_text("Ready.")).to_be_visible()

    def click(button, until, shot):
        panel.get_by_role("button", name=button, exact=True).click()
        expect(panel.get_by_text(until).first).to_be_visible()
        page.screenshot(path=SHOTS / f"{shot}.png")

    def fill(name, value):
        panel.get_by_label(name, exact=True).fill(str(value))
        panel.get_by_label(name, exact=True).press("Tab")

    odd = write_coded_tree(tmp_path / "odd")
    (odd / "ant" / "<b>bad.jpg").write_text("no image")
    fill("source", tmp_path / "gone")
    click("Run", "Cannot open the source", "1-error")
    fill("source", odd)
    click("Show dataset", "Done, with 1 bad file.", "2-dataset")
    expect(panel.get_by_text("<b>bad.jpg")).to_be_visible()
    fill("source", varied_tree)
    click("Compare pixels", "Done.", "3-pixels")
    expect(panel.locator("img:visible")).to_have_count(1)

    click("Run", "verifying", "4-progress")
    click("Stop", "Stopped. What was measured is kept.", "5-stopped")
    assert not benchlib.read_results(tmp_path / "results").attrs["finished"]
    click("Run", "verifying", "4-progress")
    run_all(page)
    click("Stop", "Stopped. What was measured is kept.", "5-stopped")

    fill("source", varied_tree)
    fill("seconds", 0.1)
    panel.get_by_label("backend", exact=True).select_option(["hdf5", "ffcv", "dali-cpu"])
    panel.get_by_label("workers", exact=True).select_option(["1"])
    for _ in range(2):
        click("Run", "verifying", "4-progress")
        expect(panel.get_by_text("Done.")).to_be_visible()
    page.screenshot(path=SHOTS / "6-results.png")
    table = benchlib.read_results(tmp_path / "results")
    assert (set(table["backend"]), table["repeats"].min()) == ({"hdf5", "ffcv", "dali-cpu"}, 3)
    expect(panel.locator("table").first.locator("tbody tr")).to_have_count(len(table))
    assert_every_column_is_in_sight(page)

    run_all(page := open_page("compare"))
    expect(page.get_by_text(f"Of {len(table)} cases:")).to_be_visible()
    expect(page.get_by_role("cell", name="stopped")).to_have_count(2)
    expect(page.get_by_role("cell", name="only in")).to_have_count(0)
    page.screenshot(path=SHOTS / "7-compare.png")


@pytest.mark.parametrize("is_saved", [False, True])
def test_the_panel_outlives_a_reload_of_the_page_during_a_run(open_page, varied_tree, is_saved):
    run_all(page := open_page("explore"))
    panel = page.locator(".jp-OutputArea-output.widget-vbox, .jp-OutputArea-output > .widget-vbox").last
    expect(panel.get_by_text("Ready.")).to_be_visible()
    for name, value in {"source": varied_tree, "seconds": 20}.items():
        panel.get_by_label(name, exact=True).fill(str(value))
        panel.get_by_label(name, exact=True).press("Tab")
    if is_saved:
        page.keyboard.press("Control+s")
    panel.get_by_role("button", name="Run", exact=True).click()
    expect(panel.get_by_text("verifying")).to_be_visible()
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    if not is_saved:
        expect(page.get_by_text("Run all cells to show the panel")).to_be_visible()
        run_all(page)
    expect(panel.get_by_label("source", exact=True)).to_have_value(str(varied_tree))
    expect(panel.get_by_text("timing in turns")).to_be_visible()
    panel.get_by_role("button", name="Stop", exact=True).click()
    expect(panel.get_by_text("Stopped. What was measured is kept.")).to_be_visible()


@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_the_stored_outputs_fit_the_window_and_the_links_lead_to_the_manual(open_page, theme):
    for name in ("diagnose", "storage", "chunking", "compression", "sampling", "compare", "bench"):
        page = open_page(name, theme, height=7000)
        expect(page.locator(".jp-OutputArea img").first).to_be_visible()
        page.wait_for_timeout(1500)  # it draws the later cells bit by bit
        assert_every_column_is_in_sight(page)
        page.screenshot(path=SHOTS / f"{name}-{theme.lower()}.png")
    page.get_by_role("link", name="The method").click()
    expect(page.get_by_role("tab", name="method.md")).to_be_visible()
