"""The error that a user can cure, and how a command reports whatever ends it."""

import _thread
import argparse
import contextlib
import errno
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

LESS_MEMORY = "Lower --batch-size, --size or --cache-gb, use --precision bf16 on a GPU, or a smaller --backbone."
_NO_MEMORY = ("MemoryError", "out of memory", "allocate memory", "enough memory", "bad_alloc")
DIVERGED = (
    "the model's features are non-finite or overflow, so its training diverged. Train it with a lower --lr, or with "
    "--clip 5."
)


class UserError(Exception):
    """Its message names the cause and the cure. Commands print it with no traceback and exit with status 2."""


class Busy(UserError):
    """Another process holds the lock."""


class WriteError(UserError):
    """A file could not be written."""


def say(message: object) -> None:
    erase = "\r" + " " * (shutil.get_terminal_size().columns - 1) + "\r" if sys.stderr.isatty() else ""
    print(f"{erase}{message}", file=sys.stderr, flush=True)


def some(items: Iterable[object], limit: int = 5) -> str:
    """'a, b, c and 4 more'."""
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


class Parser(argparse.ArgumentParser):
    """Reports a bad flag in one line, and takes no abbreviations, which a later flag could make ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. --help lists the flags.\n")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save wraps the file's error, or a Ctrl-C, in one of its own
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        if not isinstance(cause, OSError):
            raise
        full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space and pass --resume: the last checkpoint is whole." if full else "Choose another --out."
        raise WriteError(f"cannot write {path}: {cause.strerror or cause}. {cure}") from error


def exit_status(command: Callable[[], object], how_to_resume: Callable[[], str] = lambda: "") -> int:
    """Run a command: 0 done, 1 the run failed, 2 a mistake that the message cures, 128 + N ended by signal N."""

    class Stop(KeyboardInterrupt):
        def __del__(self) -> None:
            """A bare `except:`, such as deepcopy has, swallows a stop. Its signal then comes again."""
            if running:
                threading.Timer(0.01, _thread.interrupt_main, self.args).start()

    def interrupt(number: int, frame: object) -> None:
        raise Stop(number)

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        try:
            running = True
            command()
        finally:
            running = False
    except KeyboardInterrupt as stop:
        say(f"stopped.{how_to_resume()}")
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    except UserError as error:
        say(f"error: {error}")
        return 2
    except FloatingPointError as error:
        say(f"error: {error}. Nothing was averaged from it. Start again with a lower --lr, or with --clip 5.")
        return 2
    except ConnectionError as error:
        say(f"error: {error}.{how_to_resume()}")
        return 1
    except (MemoryError, RuntimeError) as error:
        if not any(words in repr(error) for words in _NO_MEMORY):
            raise
        say(f"error: out of memory. {LESS_MEMORY}")
        return 2
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 0
