"""`make test-install`: the last commit installs with pip alone, and works outside the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.timeout(1800)
PLAIN = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "CONDA", "LD_"))}


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=PLAIN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """One environment serves both, since PyTorch takes gigabytes."""
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / "bin"


def wheel(scripts, folder):
    call("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    call(scripts / "pip", "wheel", "--no-deps", "./clone", cwd=folder)
    (path,) = folder.glob("benchlib-*.whl")
    names = zipfile.ZipFile(path).namelist()
    assert "benchlib/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)
    return path


@pytest.mark.parametrize("origin", [wheel, lambda *_: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_install(scripts, tmp_path, varied_tree, origin):
    call(scripts / "pip", "uninstall", "--yes", "benchlib", cwd=tmp_path)
    call(scripts / "pip", "install", origin(scripts, tmp_path), cwd=tmp_path)
    (work := tmp_path / "work").mkdir()
    assert str(scripts.parent) in call(
        scripts / "python", "-c", "import benchlib; print(benchlib.__file__)", cwd=work
    )
    assert "ffcv is not installed. To get it" in call(
        scripts / "python", "-m", "benchlib", "doctor", cwd=work
    )
    flags = ["--repeats", "1", "--seconds", "0.1", "--workers", "1", "--image-size", "32"]
    table = call(scripts / "benchlib", "bench", varied_tree, *flags, cwd=work)
    assert [line.split()[1] for line in table.splitlines()[1:7]].count("native") == 3
    assert "skipped: dali-cpu" in table
    call(scripts / "benchlib", "notebooks", "notebooks", cwd=work)
    assert (work / "notebooks" / "benchlib-manual" / "method.md").is_file()
    assert {path.name for path in work.glob("notebooks/*.ipynb")} == {
        path.name for path in ROOT.glob("notebooks/*.ipynb")
    }
