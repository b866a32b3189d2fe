"""Federated domain generalization: DACS, StableFDG and the methods they are compared with.

python run.py --demo                                  generated data, about a minute
python run.py --sources MS C2 C3 --target M           DACS with the paper's settings, data under ./data
python run.py --sources PACS/photo PACS/cartoon PACS/sketch --target PACS/art_painting --method stablefdg
python run.py --evaluate runs/NAME/model.pt --target C3
"""

import argparse
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from errors import Parser, UserError
from progress import say
from settings import FREE, GROUP_OF, Settings, add_flags, as_flag

# torch takes seconds to import, so modules that need it are imported only once the flags are known to be good.

LESS_MEMORY = "Lower --batch-size, --size or --cache-gb, use --precision bf16 on a GPU, or a smaller --backbone."


def make_parser() -> Parser:
    parser = Parser(description=__doc__, usage="%(prog)s --sources NAME [NAME ...] --target NAME [options]")
    presets, modes = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    presets.add_argument(
        "--demo",
        dest="preset",
        action="store_const",
        const="demo",
        help="generate toy domains and train on them; add --task classification for that form",
    )
    presets.add_argument(
        "--small",
        dest="preset",
        action="store_const",
        const="small",
        help="the tiny backbone and small images: minutes on one CPU thread",
    )
    modes.add_argument(
        "--resume", action="store_true", help="continue the run in --out; with no --sources, its saved flags are used"
    )
    modes.add_argument(
        "--check", action="store_true", help="decode all the data, print counts and problems, and train nothing"
    )
    modes.add_argument("--evaluate", metavar="MODEL", type=Path, help="score a saved model.pt on --target")
    add_flags(parser)
    return parser


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in GROUP_OF}


def default_out(args: argparse.Namespace, s: Settings) -> Path:
    if args.preset == "demo":  # a demo is run again and again, so each gets a new folder
        folders = [Path("runs/demo")]
        for number in count(2):
            if not folders[-1].exists():
                return folders[-2] if args.resume and len(folders) > 1 else folders[-1]
            folders.append(Path(f"runs/demo-{number}"))
    name = f"{Path(s.method).stem}-{'holdout-' if s.holdout else ''}{Path(s.scored_on or '').name}-seed{s.seed}"
    return Path("runs", re.sub(r"[^\w+.-]", "_", name))


def complete(args: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    """The flags, with those that a bare --resume or --demo leaves out."""
    from checkpoint import RunFolder, load_file
    from synthetic import DOMAINS

    if args.resume and "out" in given and "sources" not in given and args.preset != "demo":
        folder = RunFolder(given["out"], int(os.environ.get("RANK", "0")))
        command = load_file(folder.pending if folder.pending.exists() else folder.checkpoint, "checkpoint")["command"]
        args.preset, given = args.preset or command["preset"], command["flags"] | given
    if args.preset == "demo":
        target = given.get("target", list(DOMAINS)[-1])
        sources = {} if args.evaluate else {"sources": [name for name in DOMAINS if name != target]}
        given = {"target": target} | sources | given
    if args.evaluate:
        allowed = FREE - {"sources"} | {"cuhk03", "any_camera", "task"}
        if unused := [as_flag(name) for name in given if name not in allowed]:
            raise UserError(f"--evaluate takes its settings from the model. Drop {', '.join(unused)}.")
    scored = given.get("target") or given.get("holdout")
    if not (scored or given.get("sources") if args.check else scored and (args.evaluate or given.get("sources"))):
        wanted = "--target" if args.evaluate else "--sources and --target"
        raise UserError(f"give {wanted}, as in --help. To try fedstyle with no data, pass --demo.")
    return given


def dispatch(args: argparse.Namespace) -> None:
    import experiment
    from checkpoint import RunFolder
    from devices import pick_device
    from plan import make_plan
    from ranks import connect, together
    from synthetic import demo_folders

    given = complete(args, given_flags(args))
    s = Settings(**given)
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
            place = str(places.get(s.target or "", s.target))
            experiment.evaluate_saved(args.evaluate, s, place, device, folder.path if writes else None)
        elif args.check:
            experiment.check_data(make_plan(given | {"cache_gb": 0}, args.preset, link, places))
        else:
            args.resumable = folder.path
            command = {"preset": args.preset, "flags": given}
            experiment.train(make_plan(given, args.preset, link, places), link, device, folder, command, args.resume)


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
    args = make_parser().parse_args(argv)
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
