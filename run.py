"""Federated domain generalization: DACS, StableFDG and the methods they are compared with.

python run.py --demo                                  generated data, about a minute
python run.py --sources MS C2 C3 --target M           DACS with the paper's settings, data under ./data
python run.py --sources PACS/photo PACS/cartoon PACS/sketch --target PACS/art_painting --method stablefdg
python run.py --evaluate runs/NAME/model.pt --target C3

In Python, `train(sources=["MS", "C2", "C3"], target="M")` takes the same flags as keywords.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from errors import Parser, UserError
from progress import say
from settings import FREE, GROUP_OF, Settings, add_flags, add_own_flags, as_flag, restored

# torch takes seconds to import, so modules that need it are imported only once the flags are known to be good.
if TYPE_CHECKING:
    import torch

    from checkpoint import RunFolder
    from experiment import Result
    from federated import Link
    from plan import Plan

OnRound = Callable[[dict[str, Any]], object]
MODES = ("preset", "resume", "check", "evaluate", "resumable")  # what the parsed flags hold besides settings
LESS_MEMORY = "Lower --batch-size, --size or --cache-gb, use --precision bf16 on a GPU, or a smaller --backbone."
ONE_AT_A_TIME = threading.RLock()  # runs in one process would draw from each other's random streams


def fit(
    plan: Plan,
    link: Link,
    device: torch.device,
    folder: RunFolder,
    command: dict[str, Any],
    resuming: bool,
    on_round: OnRound | None = None,
) -> Result:
    """A run, from its data to its score."""
    from devices import fast_step, precision_of
    from experiment import Scorer, journal, load_and_show, report, resume
    from federated import Federation
    from networks import new_client, starting_extractor
    from ranks import together
    from reid_model import place

    started = time.monotonic()
    with together(link):
        # Model and data
        start = place(starting_extractor(plan.method, plan.settings), device)
        data = load_and_show(plan, link, device)
    s, extra = data.settings, dict[str, Any](load_seconds=time.monotonic() - started)

    # Clients
    def client_at(site: Any, turn: Any) -> Any:
        return new_client(plan.method, start, site.classes, s, turn, device)

    federation = Federation(s, data.sites, client_at, folder.shelf, link, fast_step)
    federation.server.to(device)
    scorer = Scorer(plan, data, federation, start)
    record = scorer.new_record(command, start, time.monotonic() - started)
    if data.target and command["preset"] == "demo":
        extra["before"] = data.target.score(scorer.model)
        report(f"before training, on {data.target.domain.name}", extra["before"], data.target.domain)
    if resuming:
        resume(folder, record, federation)
    if data.target:
        where = f"{device} in {precision_of(s, device, plan.method)}"
        say(f"{s.method}: {s.backbone}, {s.size[0]}x{s.size[1]}, {s.rounds} rounds on {where}, in {folder.path}")

    # Rounds
    with journal(federation, folder, record, scorer.scores_if_due, on_round) as after_round:
        for losses in federation.rounds(len(record.metrics)):
            after_round(losses)

    # Score
    return scorer.conclude(record, folder.path, extra)


def train(on_round: OnRound | None = None, **flags: Any) -> Result:
    """Run with the command's flags as keywords: `train(demo=True, method=MyMethod, batch_size=16)`.

    `method` may be a class. `on_round` gets each line of metrics.jsonl. A mistake raises `errors.UserError`, and a
    diverged client `FloatingPointError`. Calls from several threads take turns.
    """
    import torch

    def refuse(message: str) -> NoReturn:
        raise UserError(f"{message}. The keywords are the flags of run.py --help.")

    method, words = flags.pop("method", None), []
    parser = make_parser(method=method)
    parser.error = refuse  # type: ignore[method-assign]
    if "check" in flags or "help" in flags:
        refuse("train() has no such mode")
    for name, value in flags.items():
        if value is True or (value is False and name not in ("demo", "small", "medium", "resume")):
            words.append(as_flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [as_flag(name), *map(str, value)]
        elif value is not None and value is not False:
            words.append(f"{as_flag(name)}={value}")
    args = parser.parse_args(words)
    if method is not None:
        args.method = os.fspath(method) if isinstance(method, os.PathLike) else method
    with ONE_AT_A_TIME, torch.random.fork_rng([]), torch.enable_grad():
        threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        try:
            return dispatch(args, on_round)
        finally:
            torch.set_num_threads(threads)
            torch.use_deterministic_algorithms(deterministic)


def make_parser(argv: Sequence[str] = (), method: Any = None) -> Parser:
    """With the own flags of `method`, or of the file that --method names in `argv`."""
    parser = Parser(description=__doc__, usage="%(prog)s --sources NAME [NAME ...] --target NAME [options]")
    presets, modes = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    for name, help in {
        "demo": "generate toy domains and train on them; add --task classification for that form",
        "small": "the tiny backbone from scratch, on small images: minutes on one CPU thread",
        "medium": "a pretrained ResNet-18 on small images: minutes to an hour on one CPU thread",
    }.items():
        presets.add_argument(f"--{name}", dest="preset", action="store_const", const=name, help=help)
    modes.add_argument(
        "--resume", action="store_true", help="continue the run in --out; with no --sources, its saved flags are used"
    )
    modes.add_argument(
        "--check", action="store_true", help="decode all the data, print counts and problems, and train nothing"
    )
    modes.add_argument("--evaluate", metavar="MODEL", type=Path, help="score a model.pt or checkpoint.pt on --target")
    add_flags(parser)
    first_look = Parser(add_help=False)
    first_look.add_argument("--method", default="")
    method = method or first_look.parse_known_args(argv)[0].method
    method = os.fspath(method) if isinstance(method, os.PathLike) else method
    if not isinstance(method, str) or ".py" in method:
        from methods import find_method, own_flags

        add_own_flags(parser, own_flags(find_method(method)))
    return parser


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    flags = {name: value for name, value in vars(args).items() if name not in MODES}
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in flags.items()}


def default_out(args: argparse.Namespace, s: Settings) -> Path:
    if args.preset == "demo":  # a demo is run again and again, so each gets a new folder
        folders = [Path("runs/demo")]
        for number in count(2):
            if not folders[-1].exists():
                return folders[-2] if args.resume and len(folders) > 1 else folders[-1]
            folders.append(Path(f"runs/demo-{number}"))
    method = Path(s.method).name.replace(".py:", "-").removesuffix(".py")
    name = f"{method}-{'holdout-' if s.holdout else ''}{Path(s.scored_on or '').name}-seed{s.seed}"
    return Path("runs", re.sub(r"[^\w+.-]", "_", name))


def saved_flags(folder: RunFolder) -> tuple[str | None, dict[str, Any]]:
    """A run's preset and flags, with its relative paths made to work from here."""
    from checkpoint import load_file, started_in

    command = load_file(folder.pending if folder.pending.exists() else folder.checkpoint, "checkpoint")["command"]
    flags, home = command["flags"], started_in(folder.path, command)
    if home.resolve() == Path.cwd():
        return command["preset"], flags
    data_dir = home / Path(flags.get("data_dir", Settings.data_dir)).expanduser()

    def from_here(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [from_here(name, each) for each in value]
        is_domain = name in ("sources", "target", "more_targets", "holdout")
        if not isinstance(value, str) or not (is_domain or name in ("method", "weights") or name not in GROUP_OF):
            return value
        path = re.sub(r"\.py:\w+$", ".py", value)
        found = (home / path).exists() if is_domain else (home / path).is_file()
        return str(home / value) if found and not (is_domain and (data_dir / path).exists()) else value

    return command["preset"], {name: from_here(name, value) for name, value in flags.items()} | {
        "data_dir": str(data_dir)
    }


def complete(args: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    """The flags, with those that a bare --resume or --demo leaves out."""
    from checkpoint import RunFolder
    from synthetic import DOMAINS

    if args.resume and "out" in given and "sources" not in given and args.preset != "demo":
        preset, saved = saved_flags(RunFolder(given["out"], int(os.environ.get("RANK", "0"))))
        if "target" in given:
            saved.pop("more_targets", None)
        args.preset, given = args.preset or preset, saved | given
    if args.preset == "demo":
        targets = [given.get("target", list(DOMAINS)[-1]), *given.get("more_targets", ())]
        sources = {} if args.evaluate else {"sources": [name for name in DOMAINS if name not in targets]}
        given = {"target": targets[0]} | sources | given
    if args.evaluate:
        allowed = FREE - {"sources", "eval_every", "score_sources"} | {"cuhk03", "any_camera", "task", "method"}
        if unused := [as_flag(name) for name in given if name not in allowed]:
            raise UserError(f"--evaluate takes its settings from the model. Drop {', '.join(unused)}.")
    scored = given.get("target") or given.get("holdout")
    if not (scored or given.get("sources") if args.check else scored and (args.evaluate or given.get("sources"))):
        wanted = "--target" if args.evaluate else "--sources and --target"
        raise UserError(f"give {wanted}, as in --help. To try fedstyle with no data, pass --demo.")
    return given


def dispatch(args: argparse.Namespace, on_round: OnRound | None = None) -> Any:
    """Choose the device and the folder; then train, score a file, or check the data."""
    import experiment
    from checkpoint import RunFolder
    from devices import pick_device
    from methods import name_of
    from plan import make_plan
    from ranks import connect, together
    from synthetic import demo_folders

    given = complete(args, given_flags(args))
    named = given | ({"method": name_of(given["method"])} if "method" in given else {})
    s = restored(named)
    device = pick_device(s)
    if (args.check or args.evaluate) and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("--check and --evaluate are one-process jobs. Run them without torchrun.")
    with connect(device, s.rank_timeout) as link, contextlib.ExitStack() as stack:
        writes = not args.check and not (args.evaluate and not s.out)
        folder = RunFolder(link.from_server(str(default_out(args, s))) if not s.out else s.out, link.rank)
        with together(link):
            if writes:
                folder.create()
                if not args.evaluate:
                    stack.enter_context(folder.claim())
                if folder.holds_a_run() and not args.resume:
                    cure = "Choose" if args.evaluate else "Pass --resume to continue it, or choose"
                    raise UserError(f"{folder.path} already holds a run. {cure} another --out.")
            places = {}
            if args.preset == "demo":
                kept = writes and not args.evaluate and link.rank == 0
                home = folder.path / "data" if kept else Path(stack.enter_context(tempfile.TemporaryDirectory()))
                places = demo_folders(home, s.task)
        if args.evaluate:
            place, *more = (str(places.get(name, name)) for name in (s.target or "", *s.more_targets))
            out = folder.path if writes else None
            return experiment.evaluate_saved(args.evaluate, s, place, device, out, tuple(more), given.get("method"))
        if args.check:
            return experiment.check_data(make_plan(given | {"cache_gb": 0}, args.preset, link, places))
        args.resumable = folder.path
        command = {"preset": args.preset, "flags": named, "cwd": os.getcwd()}
        return fit(make_plan(given, args.preset, link, places), link, device, folder, command, args.resume, on_round)


def how_to_resume(args: argparse.Namespace, argv: Sequence[str]) -> str:
    if args.check or args.evaluate:
        return ""
    words = [sys.executable, sys.argv[0]] if sys.argv[0].endswith(".py") else [sys.argv[0]]
    words += argv if hasattr(args, "out") or not hasattr(args, "resumable") else [*argv, "--out", str(args.resumable)]
    words += [] if args.resume else ["--resume"]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return " To go on, repeat the torchrun command with --resume."
    return " To go on:\n" + (subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words))


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 the run failed, 2 a mistake that the message cures, 128 + N ended by signal N."""

    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt(number)

    argv = sys.argv[1:] if argv is None else argv
    try:
        args = make_parser(argv).parse_args(argv)
    except UserError as error:
        say(f"error: {error}")
        return 2
    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        dispatch(args)
    except KeyboardInterrupt as stop:
        say(f"stopped.{how_to_resume(args, argv)}")
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    except UserError as error:
        say(f"error: {error}")
        return 2
    except FloatingPointError as error:
        say(f"error: {error}. Nothing was averaged from it. Start again with a lower --lr, or with --clip 5.")
        return 2
    except ConnectionError as error:
        say(f"error: {error}.{how_to_resume(args, argv)}")
        return 1
    except (MemoryError, RuntimeError) as error:
        if not any(
            words in repr(error)
            for words in ("MemoryError", "out of memory", "allocate memory", "enough memory", "bad_alloc")
        ):
            raise
        say(f"error: out of memory. {LESS_MEMORY}")
        return 2
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 0


if __name__ == "__main__":
    sys.exit(main())
