"""bench.py."""

from helpers import QUICK, words

import bench


def test_bench_reports_every_part(monkeypatch, capsys):
    monkeypatch.setattr(bench, "alone", lambda job, *arguments: job(*arguments))
    monkeypatch.setitem(bench.GALLERIES, "market", (40, 200, 10))
    assert bench.main(words(QUICK, "--repeats", 2, "--methods", "dacs+stablefdg", "eager-dacs")) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("| dacs+stablefdg |", "| eager-dacs |", "streamed", "40 x 200 x 2,048"))
