"""`make test-browser`: clicks through explore.ipynb in real JupyterLab, in headless Chromium."""

import os
import secrets
import shutil
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

import benchlib
from tests.support import ROOT, eventually, write_coded_tree

SHOTS = ROOT / "build" / "screenshots"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
def lab(tmp_path):
    shutil.copy(ROOT / "notebooks" / "explore.ipynb", tmp_path)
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
            yield f"http://127.0.0.1:{port}/lab/tree/explore.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def page(lab):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "chromium is not on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1500, "height": 2300})
        page.goto(lab)
        yield page
        browser.close()


def test_a_run_from_start_to_stop(page, tmp_path, varied_tree):
    expect.set_options(timeout=120_000)
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_role("menuitem", name="Run All Cells", exact=True).click()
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
    click("Show dataset", "<b>bad.jpg", "2-dataset")
    fill("source", varied_tree)
    click("Compare pixels", "Starting", "3-busy")
    expect(panel.get_by_text("Done.")).to_be_visible()
    expect(panel.locator("img:visible")).to_have_count(1)
    page.screenshot(path=SHOTS / "4-pixels.png")

    click("Run", "verifying", "5-progress")
    click("Stop", "Stopped. What was measured is kept.", "6-stopped")
    assert not benchlib.read_results(tmp_path / "results").attrs["finished"]
    fill("repeats", 1)
    fill("seconds", 0.1)
    click("Run", "in a single repeat", "7-results")
    expect(panel.locator("img:visible")).to_have_count(2)
    expect(panel.locator("tbody tr")).to_have_count(len(benchlib.read_results(tmp_path / "results")))
