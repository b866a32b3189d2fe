"""The error that a user can cure, and how its messages list things."""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn

DIVERGED = (
    "the model's features are non-finite or overflow, so its training diverged. Train it with a lower --lr, or with "
    "--clip 5."
)


class UserError(Exception):
    """Its message names the cause and the cure. Commands print it with no traceback and exit with status 2."""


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
