"""Folders and list files as people have them: any letter case, litter, and whatever a spreadsheet saved."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from errors import UserError

# The last four count as images so that they are reported as unreadable, not passed over.
IMAGE = r"\.(?:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|ppm|pgm|heic|heif|avif|jxl)"
LITTER = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "__pycache__"}
LEGACY_ENCODINGS = ("cp1252", "mac_roman", "cp850", "cp1250", "cp1251", "gb18030", "cp932")
T = TypeVar("T")


def fold(name: str) -> str:
    """A name without its letter case, and with accents in one form (macOS stores them in another)."""
    return unicodedata.normalize("NFC", name).casefold()


def plain(name: str) -> str:
    """Only a name's letters and digits, so that 'Real World' is 'real_world'."""
    return re.sub(r"[\W_]", "", fold(name)) or name


def is_image(name: str) -> bool:
    return re.search(IMAGE + "$", name, re.IGNORECASE) is not None


class Folder:
    """A folder that is listed once, without its litter. Links are followed, except back to an ancestor."""

    def __init__(self, path: Path, ancestors: frozenset[str] = frozenset()) -> None:
        self.path, self.name, self.ancestors = path, path.name, ancestors

    @cached_property
    def listing(self) -> tuple[list["Folder"], list[str]]:
        try:
            with os.scandir(self.path) as scan:
                entries = [e for e in scan if not e.name.startswith(".") and e.name.lower() not in LITTER]
        except OSError as error:
            raise UserError(f"cannot list {self.path}: {error.strerror}. Check its permissions.") from error
        ancestors = self.ancestors | {os.path.realpath(self.path)}
        folders, files = [], []
        for entry in sorted(entries, key=lambda entry: entry.name):
            if not (os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()):
                files.append(entry.name)
            elif os.path.realpath(entry.path) not in ancestors:
                folders.append(Folder(Path(entry.path), ancestors))
        return folders, files

    @property
    def folders(self) -> list["Folder"]:
        return self.listing[0]

    @property
    def files(self) -> list[str]:
        return self.listing[1]

    @cached_property
    def images(self) -> list[str]:
        """The names of the images directly in this folder."""
        return [name for name in self.files if is_image(name)]

    def folder(self, *names: str) -> "Folder | None":
        """The subfolder with the first of these names that exists, however it is spelt."""
        return next((child for name in names for child in self.folders if plain(child.name) == plain(name)), None)

    def file(self, name: str) -> Path | None:
        return next((self.path / file for file in self.files if fold(file) == fold(name)), None)

    def unwrapped(self) -> "Folder":
        """Past a doubled folder, such as train/train."""
        inner = self.folder(self.name)
        return inner.unwrapped() if inner and len(self.folders) == 1 and not self.images else self

    def walk(self, parts: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
        """Every image at any depth: the parts of its path below this folder, and its whole path."""
        for name in self.images:
            yield (*parts, name), os.path.join(self.path, name)
        for child in self.folders:
            yield from child.walk((*parts, child.name))

    def levels(self, depth: int) -> Iterator[list["Folder"]]:
        """This folder, then its subfolders, then theirs."""
        level = [self]
        for _ in range(depth):
            yield level
            level = [child for folder in level for child in folder.folders]
        yield level

    @cached_property
    def _entries(self) -> dict[str, "Folder | str"]:
        entries: dict[str, Folder | str] = {name: name for name in self.files}
        entries |= {child.name: child for child in self.folders}
        return {fold(name): entry for name, entry in entries.items()} | entries

    def resolve(self, listed: str) -> str | None:
        """The file that a list means by a path, which may have backslashes or the wrong case."""
        listed = listed.replace("\\", "/")
        here: Folder | str | None = self
        for part in listed.split("/"):
            if part not in ("", ".") and isinstance(here, Folder):
                parent, here = here, here._entries.get(part) or here._entries.get(fold(part))
        if isinstance(here, str):
            return os.path.join(parent.path, here)
        paths = (self.path / unicodedata.normalize(form, listed) for form in ("NFC", "NFD"))  # absolute, or with ..
        return next((str(path) for path in paths if os.path.isfile(path)), None)


def parse_text(path: Path, parse: Callable[[str], T]) -> T:
    """Parse a text file in any encoding. If it is not Unicode, the first code page that `parse` accepts is used."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if b"\0" in raw:
        wide = "utf-32" if b"\0\0\0" in raw[:8] else "utf-16"
        marked = raw.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
        encodings = [wide if marked else wide + ("-be" if raw[0] == 0 else "-le")]
    else:
        encodings = ["utf-8", *LEGACY_ENCODINGS]
    problem = None
    for encoding in encodings:
        try:
            return parse(re.sub(r"\r\n?", "\n", raw.decode(encoding)).replace("\ufeff", "").rstrip("\x1a"))
        except UnicodeDecodeError:
            continue
        except UserError as error:
            if encoding.startswith("utf"):
                raise
            problem = problem or error
    raise problem or UserError(f"{path} is not a text file. Save it as UTF-8.")


def whole_number(text: str) -> str:
    """'0007', '7.0' and '7e+00' are '7', since spreadsheets rewrite numbers. Other text is left alone."""
    text = unicodedata.normalize("NFKC", text)
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+[0-9]{2}", text):
        text = f"{Decimal(text):f}"
    return str(int(match[1])) if (match := re.fullmatch(r"'?([+-]?[0-9]+)([.,]0+)?", text)) else text


def read_list(path: Path, folder: Folder) -> list[tuple[str, str]]:
    """The (file, label) pairs of a list with an image and a number on each line. Lines above the first are a title."""
    record = re.compile(rf"""[\s,;|"']*(.+?{IMAGE})[\s,;|"']+([+-]?[0-9]+(?:[.,]0+)?)[\s,;|"']*""", re.IGNORECASE)

    def parse(text: str) -> list[tuple[str, str]]:
        pairs = []
        for number, line in enumerate(text.split("\n"), 1):
            if match := record.fullmatch(line):
                if (file := folder.resolve(match[1])) is None:
                    raise UserError(f"{path}, line {number}: {match[1]} is not in {folder.path}. Is the copy complete?")
                pairs.append((file, whole_number(match[2])))
            elif line.strip().startswith("#"):
                continue
            elif re.search(IMAGE, line, re.IGNORECASE) or (pairs and re.search(r"\w", line)):
                raise UserError(f"{path}, line {number}: expected an image and its label, not {line.strip()!r}")
        return pairs

    return parse_text(path, parse)


def table_rows(text: str, columns: dict[str, tuple[str, ...]], needed: int) -> list[tuple[int, dict[str, str]]] | None:
    """A CSV's rows, as (line number, cells). `columns` gives the headings that each column may have, and the header
    is the first row to have the first `needed` of them. None if no row does."""
    for separator in ",;\t| ":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            for header in reader:
                headings = [plain(cell) for cell in header]
                places = {
                    c: headings.index(name) for c, names in columns.items() for name in names[::-1] if name in headings
                }
                if all(column in places for column in list(columns)[:needed]):
                    return [
                        (reader.line_num, {c: row[i].strip() if i < len(row) else "" for c, i in places.items()})
                        for row in reader
                        if "".join(row).strip() and row != header and not row[0].startswith("#")
                    ]
                if reader.line_num > 20:
                    break
        except csv.Error:
            continue
    return None
