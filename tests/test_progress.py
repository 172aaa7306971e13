import sys
import types

from benchlib.base import progress


def test_a_log_gets_a_few_lines_in_place_of_a_bar(monkeypatch, capsys):
    clock = iter(range(10_000))
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    with progress.Bar("Converting", 600) as bar:
        for _ in range(600):
            bar.update()
    lines = capsys.readouterr().err.splitlines()
    assert (len(lines), lines[0]) == (5, "benchlib: Converting 10/600, after 10 s")
