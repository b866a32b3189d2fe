"""Run a grid of methods x targets x seeds, and print its table as Markdown, CSV and LaTeX.

  python sweep.py --grid dacs-table1
  python sweep.py --grid stablefdg-pacs --small --methods fedavg stablefdg --seeds 1 2
  python sweep.py --methods fedpav dacs "dacs --lambda-au 0" --sources C2 C3 M --targets M C3
  python sweep.py --methods fedpav fedstyle --sources MS C2 C3 --holdouts C2 C3

Any other flag goes to run.py. Finished runs are skipped, broken ones are resumed, and a failure stops only its cell.
"""

import argparse
import json
import re
import shlex
import signal
import subprocess
import sys
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import run
from errors import Parser, UserError
from grids import GRIDS, Column, Grid, Row
from progress import say
from settings import COUNT, GROUP_OF, WHOLE
from tables import FORMATS, Table, mean_and_spread

METRICS = {"mAP": "mAP", "rank1": "rank-1", "accuracy": "accuracy"}
Results = dict[tuple[Row, Column], list[dict[str, Any]]]


def make_parser() -> Parser:
    parser = Parser(description=__doc__)
    parser.add_argument("--grid", choices=GRIDS, help="a table of the papers; the next four flags replace parts of it")
    parser.add_argument("--methods", nargs="+", metavar="METHOD", help="the rows: methods, with any flags in quotes")
    parser.add_argument("--sources", nargs="+", metavar="NAME", help="each column trains on these, less its target")
    scored = parser.add_mutually_exclusive_group()
    scored.add_argument("--targets", "--target", nargs="+", metavar="NAME", help="the columns")
    scored.add_argument("--holdouts", nargs="+", metavar="SOURCE", help="columns scored on held-out sources")
    parser.add_argument("--seeds", "--seed", nargs="+", type=WHOLE, default=[1, 2, 3], help="(default: 1 2 3)")
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"), help="runs and tables (default: runs/sweep)")
    parser.add_argument("--jobs", type=COUNT, default=1, help="runs at a time (default: 1)")
    parser.add_argument("--table-only", action="store_true", help="run nothing, and tabulate what has finished")
    return parser


def make_grid(args: argparse.Namespace, small: bool) -> tuple[Grid, dict[tuple[Row, Column], str]]:
    """The grid, and the published figures of those cells that the paper has too."""
    paper = GRIDS.get(args.grid, Grid([], []))
    rows, columns, targets = paper.rows, paper.columns, args.targets or args.holdouts
    if args.methods:
        known = {row.flags: row for row in paper.rows if row.source is None}
        rows = [known.get(f"--method {text}", Row(text, f"--method {text}")) for text in dict.fromkeys(args.methods)]
    elif small:  # a ViT has no small form
        rows = [row for row in rows if "vit" not in row.flags.split()]
    if args.sources and targets:
        columns = [Column(t, tuple(name for name in args.sources if name != t), t) for t in dict.fromkeys(targets)]
    elif targets:
        columns = [column for column in columns if column.target in targets or column.name in targets]
    if not rows or len(columns) < len(set(targets or "*")) or (args.sources and not targets):
        raise UserError("give a --grid (with only its own --targets), or --methods, --sources and --targets")
    published = {
        (row, column): figure
        for row in paper.rows
        for known, figure in zip(paper.columns, row.published.split(), strict=True)
        for column in columns
        if column[1:] == known[1:]
    }
    return Grid(columns, rows), published


def cell_flags(row: Row, column: Column, seed: int, common: list[str], holdout: bool) -> list[str]:
    sources = column.sources if row.source is None else column.sources[row.source : row.source + 1]
    scored = [column.target, "--holdout", column.target] if holdout else ["--target", column.target]
    return [
        *common,
        *shlex.split(row.flags, posix="\\" not in row.flags),
        "--sources",
        *sources,
        *scored,
        "--seed",
        str(seed),
    ]


def cell_folder(flags: list[str]) -> str:
    """Named by all that decides its result, so that grids share their runs and other settings never reuse them."""
    args = run.make_parser().parse_args(flags)
    deciding = {k: v for k, v in run.given_flags(args).items() if GROUP_OF[k] != "machine" and k != "seed"}
    digest = zlib.crc32(json.dumps([args.preset, deciding], sort_keys=True).encode())
    scored = Path(deciding.get("holdout") or args.target).name
    return re.sub(r"[^\w+.-]", "_", f"{Path(args.method).stem}-{scored}-{digest:08x}-seed{args.seed}")


def read_result(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / "result.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None


def run_cells(cells: dict[Path, list[str]], jobs: int) -> None:
    """Each in its own process, whose output goes to log.txt in its folder."""
    waiting = [(folder, flags) for folder, flags in cells.items() if read_result(folder) is None]
    say(f"{len(cells) - len(waiting)} of {len(cells)} runs are finished already")
    running: dict[Path, subprocess.Popen[bytes]] = {}
    program = ["-m", run.__name__] if run.__package__ else [run.__file__]
    try:
        while waiting or running:
            if waiting and len(running) < jobs:
                folder, flags = waiting.pop(0)
                folder.mkdir(parents=True, exist_ok=True)
                say(f"running {folder}")
                with open(folder / "log.txt", "ab") as log:
                    command = [sys.executable, *program, *flags, "--out", str(folder), "--resume"]
                    running[folder] = subprocess.Popen(command, stdout=log, stderr=log)
            for folder in [folder for folder, process in running.items() if process.poll() is not None]:
                status = running.pop(folder).returncode
                last = (folder / "log.txt").read_text(errors="replace").strip().rpartition("\n")[2]
                say(f"{folder} failed with status {status}: {last}" if status else last)
            time.sleep(0.1)
    finally:
        for process in running.values():
            process.terminate()
            process.wait()


def tabulate(grid: Grid, results: Results, published: dict[tuple[Row, Column], str], seeds: int) -> Table:
    finished = [result for cell in results.values() for result in cell]
    metrics = [metric for metric in METRICS if any(metric in result for result in finished)] or ["mAP"]
    table = {"Method": [row.name for row in grid.rows]}
    for column in grid.columns:
        for metric in metrics:
            scores = ([result[metric] for result in results[row, column] if metric in result] for row in grid.rows)
            table[f"{column.name} {METRICS[metric]}"] = [mean_and_spread(values, seeds) for values in scores]
        if any((row, column) in published for row in grid.rows):
            table[f"{column.name} published"] = [published.get((row, column), "") for row in grid.rows]
    if metrics == ["accuracy"] and len(grid.columns) > 1:
        table["Average"] = []
        for row in grid.rows:
            by_seed = [{r["settings"]["seed"]: r["accuracy"] for r in results[row, column]} for column in grid.columns]
            means = [fmean(c[seed] for c in by_seed) for seed in by_seed[0] if all(seed in c for c in by_seed)]
            table["Average"].append(mean_and_spread(means, seeds))
    times = (
        [result["train_seconds"] for column in grid.columns for result in results[row, column]] for row in grid.rows
    )
    table["Seconds per run"] = [f"{fmean(seconds):.0f}" if seconds else "" for seconds in times]
    return [list(table), *zip(*table.values(), strict=True)]


def sweep(args: argparse.Namespace, common: list[str]) -> int:
    grid, published = make_grid(args, "--small" in common)
    seeds, cells = list(dict.fromkeys(args.seeds)), {}
    folders: dict[tuple[Row, Column], list[Path]] = {(row, column): [] for row in grid.rows for column in grid.columns}
    for seed in seeds:  # a whole table at one seed comes first
        for (row, column), of_cell in folders.items():
            flags = cell_flags(row, column, seed, common, bool(args.holdouts))
            of_cell.append(args.out / cell_folder(flags))
            cells[of_cell[-1]] = flags
    args.out.mkdir(parents=True, exist_ok=True)
    if not args.table_only:
        run_cells(cells, args.jobs)
    results = {cell: list(filter(None, map(read_result, paths))) for cell, paths in folders.items()}
    table = tabulate(grid, results, published, len(seeds))
    for suffix, render in FORMATS.items():
        (args.out / f"{args.grid or 'table'}.{suffix}").write_text(render(table), encoding="utf-8")
        print(render(table))
    note = " Published figures (mAP/rank-1, or accuracy) are the papers' own, at full scale." if published else ""
    print(f"Mean ± sample standard deviation over seeds {' '.join(map(str, seeds))}.{note}")
    layouts = {f"{d['name']} [{d['layout']}]" for cell in results.values() for r in cell for d in r["domains"]}
    print(f"Data: {', '.join(sorted(layouts)) or 'no run has finished'}")
    return 0 if all(len(cell) == len(seeds) for cell in results.values()) else 1


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 if the table is whole, 1 if runs are missing from it, 2 for a mistake."""
    args, common = make_parser().parse_known_args(argv)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if "--method" in common:
            raise UserError("a sweep takes --methods")
        return sweep(args, common)
    except KeyboardInterrupt:
        say("stopped. The same command goes on from here.")
        return 130
    except (UserError, OSError) as error:
        say(f"error: {error}")
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)


if __name__ == "__main__":
    sys.exit(main())
