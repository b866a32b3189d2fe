"""sweep.py, figures.py and bench.py."""

import csv
import statistics

import numpy as np
import pytest
from helpers import QUICK, main, result, words
from PIL import Image

import bench
import figures
import run
import sweep
import tables
from grids import GRIDS
from methods import METHODS


def test_a_sweep_skips_resumes_and_carries_on(data, out, capsys):
    flags = words(QUICK, "--data-dir", data, "--sources", "a", "b", "t", "--targets", "t", "--out", out, "--jobs", 2)
    flags += ["--seeds", "1", "2", "--methods", "fedpav --batch-size 64", "fedpav"]
    assert sweep.main(flags) == 1
    printed = capsys.readouterr()
    assert printed.err.count("4 identities") == 2 and "| fedpav" in printed.out and r"\begin{tabular}" in printed.out
    first, second = sorted(path.parent for path in out.glob("*/result.json"))
    scores = [result(folder)["mAP"] for folder in (first, second)]
    rows = list(csv.reader((out / "table.csv").read_text(encoding="utf-8").splitlines()))
    assert [row[1] for row in rows] == ["t mAP", "missing", f"{np.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"]

    (second / "result.json").unlink()
    log = (first / "log.txt").read_text()
    assert sweep.main([*flags[:-2], "fedpav"]) == 0
    assert (first / "log.txt").read_text() == log and "resuming after round 2" in (second / "log.txt").read_text()
    assert result(second)["mAP"] == scores[1]


def test_other_settings_never_reuse_a_run():
    base = ["--method", "dacs", "--sources", "a", "--target", "t", "--seed", "1"]
    changes = [[], ["--lr", "0.1"], ["--small"], ["--seed", "2"], ["--sources", "b"], ["--data-dir", "x"]]
    assert len({sweep.cell_folder(base + change) for change in changes}) == len(changes)
    assert sweep.cell_folder([*base, "--threads", "3"]) == sweep.cell_folder(base)


@pytest.mark.parametrize("name", GRIDS)
def test_named_grids_are_valid_runs_with_published_columns(name, out, capsys):
    for row in GRIDS[name].rows:
        for column in GRIDS[name].columns:
            args = run.make_parser().parse_args(sweep.cell_flags(row, column, 1, [], False))
            assert args.method in METHODS and args.target not in args.sources
    assert sweep.main(["--grid", name, "--table-only", "--out", str(out)]) == 1
    header, first, *_ = csv.reader((out / f"{name}.csv").read_text(encoding="utf-8").splitlines())
    published = [cell for title, cell in zip(header, first, strict=True) if title.endswith("published")]
    assert published == GRIDS[name].rows[0].published.split()


def test_published_figures_never_stand_beside_other_data(out, capsys):
    sweep.main(
        words("--grid", "dacs-table2", "--sources", "ward", "C2", "--targets", "M", "--table-only", "--out", out)
    )
    assert "25.4" not in capsys.readouterr().out


def test_names_are_escaped():
    table = [["a_b", "c"], ['x|y, "z" & 5% <\\', "1.0 ± 0.5"]]
    assert tables.as_markdown(table).splitlines()[2] == r'| x\|y, "z" & 5% \<\\ | 1.0 ± 0.5 |'
    assert list(csv.reader(tables.as_csv(table).splitlines())) == table
    assert r'x\textbar{}y, "z" \& 5\% \textless{}\textbackslash{} & 1.0 $\pm$ 0.5 \\' in tables.as_latex(table)
    assert tables.mean_and_spread([1, 3], 3) == "2.0 ± 1.4 (2 of 3 seeds)"


@pytest.mark.parametrize(
    ("task", "method", "names"),
    [("reid", "dacs+stablefdg", set(figures.FIGURES)), ("classification", "fedavg", {"tsne", "curves", "matches"})],
)
def test_figures(task, method, names, request, out):
    assert main(request.getfixturevalue(task), "--method", method, "--out", out) == 0
    assert figures.main([str(out)]) == 0
    assert {path.stem for path in (out / "figures").iterdir()} == names
    assert all(np.asarray(Image.open(path)).std() > 5 for path in (out / "figures").iterdir())
    assert figures.main([str(out), "--only", "stylised"]) == (0 if "stylised" in names else 2)
    assert figures.main([str(out / "absent")]) == 2


def test_bench_reports_every_part(monkeypatch, capsys):
    monkeypatch.setattr(bench, "alone", lambda job, *arguments: job(*arguments))
    monkeypatch.setitem(bench.GALLERIES, "market", (40, 200, 10))
    assert bench.main(words(QUICK, "--repeats", 2, "--methods", "dacs+stablefdg", "eager-dacs")) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("| dacs+stablefdg |", "| eager-dacs |", "streamed", "40 x 200 x 2,048"))
