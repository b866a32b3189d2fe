"""Whether paths can be read in another way than a stated pattern reads them, and the flag for each way."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, product
from pathlib import Path
from typing import NamedTuple

from fedstyle.errors import UserError, some
from fedstyle.readers.checks import contrary_list, fault_in, one_to_one
from fedstyle.readers.domain import Entry, described
from fedstyle.readers.files import Folder, Parts, fold, plain, split_of, whole_number
from fedstyle.readers.patterns import PERSON, by_pattern, is_camera

FEW = 5  # a number with fewer values is not taken for the person, unless the person has as few
MANY = 20  # more folders than this are not taken for cameras, sites or days
PLACES = ("{scene}", "{camera}", "*")  # a place may have its own people and cameras, its own cameras, or neither
DATE = r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d"
VIEW = re.compile(
    r"(c|ch|channel)[ _-]?[0-9]+|(cam|camera|view)[\W_].+|.+[\W_](cam|camera|view)|[a-z]|front(al)?|back|rear|side|left"
    r"|right|top|aerial|ground|occluded|partial|whole|holistic|visible|rgb|thermal|infrared|ir"
)
GROUP = re.compile(rf"(day|seq|sequence|scene|session|site|track|clip|vid|video|part|batch|shard|fold|trunk)\d+|{DATE}")
MARKS = {  # how a name ends when it says what its last number or letter is
    "identity": rf"(?<![a-z]){PERSON}\d+$",
    "camera": r"(?<![a-z])(c\d+|(cam|camera|view|cctv)([ _-]?\d+|[ _-][a-z]))$",
    "scene": r"(?<=[\W_])s\d+$|(?<![a-z])scene[ _-]?\d+$",
    "count": r"(?<![a-z])(im(g|age)?|pic|photo|f|frame|shot|vid|video|clip|seq|aug|patch|dsc|t|track)s?[ _-]?\d+$"
    r"|(?<!\d)20\d\d([-_.]\d\d){1,2}$",
}


class Column(NamedTuple):
    """A folder, or a word, number or mark in the image's name, across paths of one form."""

    cells: tuple[str, ...]
    is_folder: bool
    mark: str  # what the paths say that it is, if anything
    variety: int  # how many values it has


def columns_of(paths: Sequence[Parts]) -> tuple[list[int], list[Column]]:
    """The positions of the paths of the commonest form, and their columns. Names of no common form are one column."""
    names = [re.findall(r"\d+|[^\W\d_]+|.", os.path.splitext(parts[-1])[0]) for parts in paths]
    forms = [(len(parts), *map(str.isdigit, name)) for parts, name in zip(paths, names, strict=True)]
    if 3 * max(Counter(forms).values()) < len(forms):
        names, forms = [[parts[-1]] for parts in paths], [(len(parts),) for parts in paths]
    form = Counter(forms).most_common(1)[0][0]
    kept = [i for i in range(len(paths)) if forms[i] == form]
    columns, before = [], ""
    for place, cells in enumerate(zip(*((*paths[i][:-1], *names[i]) for i in kept), strict=True)):
        is_folder, values = place < form[0] - 1, sorted(set(cells))
        marks = (mark for mark in MARKS if all(re.search(MARKS[mark], fold(before + each)) for each in values[:MANY]))
        columns.append(Column(cells, is_folder, next(marks, ""), len(values)))
        before += "" if is_folder else cells[0]
    return kept, columns


def could_be_people(column: Column) -> bool:
    """Most of its values are on several images, and it is no camera, count or date."""
    recurring = sum(count > 1 for count in Counter(column.cells).values())
    dates = re.fullmatch(DATE, column.cells[0]) or split_of(column.cells[0])
    return column.variety > 1 and 2 * recurring > column.variety and column.mark in ("", "identity") and not dates


def odd_folders(labels: Sequence[str], views: bool) -> str:
    """Why the folders of these images are neither people nor classes. With `views`, names such as left count too."""
    names = Counter(labels)
    splits = {name for name in names if split_of(name)}
    if len(splits) == 1 and any(0 < names[name] < 0.7 * len(labels) for name in ("train", "probe", "gallery")):
        splits = set()  # which are classes too
    kinds = {
        "cameras or views": names if views and all(map(VIEW.fullmatch, names)) else set(filter(is_camera, names)),
        "splits": splits,
        "batches or days": names if all(GROUP.fullmatch(plain(name)) for name in names) else set(),
    }
    return next((f"the folders {some(sorted(odd))} are named like {kind}" for kind, odd in kinds.items() if odd), "")


def rival_people(paths: list[Parts], entries: list[Entry], market: bool) -> str:
    """What else in the paths could be the person, or nothing. Market's 0002_c1, person17 and a folder 0017 say who it
    is, so other numbers beside those are shots."""
    kept, columns = columns_of(paths)
    labels, cameras = [entries[i].label for i in kept], [entries[i].camera for i in kept]
    people, views = len(set(labels)), len(set(zip(labels, cameras, strict=True)))
    own = [column for column in columns if one_to_one(column.cells, labels)]
    in_folder = any(column.is_folder for column in own)
    padded = any(re.fullmatch(r"0\d{3,}", min(column.cells)) for column in own if column.is_folder)
    stated = market or any(column.mark == "identity" for column in own)
    for column in columns:
        values = [whole_number(fold(cell)) for cell in column.cells]
        if column.variety in (1, len(kept)) or one_to_one(values, labels) or one_to_one(values, cameras):
            continue
        shown = some(sorted(set(column.cells)), 3)
        if column.is_folder or column.mark in ("identity", "camera"):
            return f"it does not explain the {column.mark or 'folders'} {shown}"
        if stated or not could_be_people(column):
            continue
        steady = len(set(zip(labels, cameras, values, strict=True))) == views < len(kept)
        counts_up = len({label for label, value in zip(labels, values, strict=True) if value in ("0", "1")}) == people
        if steady and cameras[0]:  # as the person is in the folder of a tracklet
            rival = column.variety >= FEW
        elif padded or (steady and not values[0].isdigit()):  # a first name
            rival = False
        elif in_folder and cameras[0]:
            rival = people <= MANY and column.variety > people
        else:
            rival = column.variety >= min(people, FEW) and not (in_folder and people > MANY and counts_up)
        if rival:
            return f"the people could also be {shown}"
    if in_folder and not (stated or padded) and people <= 10 and len(kept) >= (8 if people <= 3 else 100) * people:
        return f"{len(kept):,} images would be of only {people} people"
    return ""


def people_in_classes(paths: list[Parts]) -> str:
    """Why bare folders may be cameras and not classes: something runs across them, and is not a count of the images."""
    folders, *columns = columns_of(paths)[1]
    for column in filter(could_be_people, columns if folders.variety <= MANY else []):
        pairs = len(set(zip(folders.cells, column.cells, strict=True)))
        is_name = column.mark or re.fullmatch(r"\D{2,}", column.cells[0])
        if pairs >= 1.5 * column.variety and column.variety >= FEW and (is_name or 1.4 * pairs <= len(column.cells)):
            return f"its folders may be classes, or else cameras that saw {some(sorted(set(column.cells)), 3)}"
    return ""


def candidates(root: Folder, task: str | None) -> Iterator[str]:
    """A pattern for each choice of a person and a camera among the columns, likeliest first, and one for classes."""
    columns = columns_of([tuple(dropwhile(split_of, parts)) for parts, _ in root.images])[1]
    people = [column for column in columns if could_be_people(column._replace(mark=column.mark.replace("count", "")))]
    people = [column for column in people if column.mark == "identity"] or people
    people = [column for column in people if column.variety >= min(max(other.variety for other in people), FEW)]
    people.sort(key=lambda column: (not (column.is_folder and column.variety > MANY), -column.variety))
    named = [column for column in columns if column.mark == "camera" and column.variety > 1][:1]
    few = [c for c in columns if 1 < c.variety <= MANY and not c.mark and not split_of(c.cells[0])]
    cameras: list[Column | None] = [*named] if named else [*few, None]
    people = [] if task == "classification" else people
    for place, person, camera in product(PLACES, people, cameras):
        if camera is None or not one_to_one(person.cells, camera.cells):
            yield pattern_for(columns, {"identity": person, "camera": camera}, place)
    folders = [column for column in columns if column.is_folder and column.variety > 1]
    if task != "reid" and folders and not odd_folders(list(map(fold, folders[0].cells)), views=False):
        yield pattern_for(columns, {"class": folders[0]})


def pattern_for(columns: list[Column], fields: dict[str, Column | None], place: str = "*") -> str:
    """`place` is for a scene, or a folder above the identities, if they recur in several and it is not the camera."""
    person, camera, pattern = fields.get("identity"), fields.get("camera"), ""
    for column in columns:
        first = column.cells[0]
        if field := next((name for name, chosen in fields.items() if chosen is column), None):
            word = re.match(r"(?i)c(am(era)?[ _-]?)?(?=[0-9]+$)", first) if column.mark == "camera" else None
            pattern += f"{word[0] if word else ''}{{{field}}}"
        elif column.variety == 1:
            pattern += re.sub(r"[*#{}(=\"$`!\\]", "?", first)
        elif person and (column.mark == "scene" or (column.is_folder and "{identity}" not in pattern)):
            recur = len(set(zip(person.cells, column.cells, strict=True))) > max(person.variety, column.variety)
            known = split_of(first) or (camera and one_to_one(camera.cells, column.cells))
            pattern += place if recur and not known else "*" if column.is_folder else "#"
        else:
            pattern += "#" if first.isdigit() and not column.is_folder else "*"
        pattern += "/" * column.is_folder
    return re.sub(r"(?<=/)[^/{}]+$|(?<=\}[_ .-])[^/{}]+$", "*", pattern)


def offers(root: Folder, task: str | None, name: str, files: list[Path]) -> Iterator[str]:
    """The readings that fit the images and pass every check: each one's flag, and what it makes of three paths."""
    for pattern in dict.fromkeys(candidates(root, task) if root.images else ()):
        with suppress(UserError):
            reading = by_pattern(root, pattern)
            entries, value = reading.entries, f"{name}={pattern}" if name else pattern
            if len(entries) <= 9 * len(reading.misnamed) or fault_in(reading) or contrary_list(reading, files):
                continue
            quoted = shlex.quote(value) if re.search(r'["$`!]', value) else f'"{value}"'
            lines = [f"--name-pattern {quoted}" + " --skip-bad" * bool(reading.misnamed)]
            lines += [described(entries[len(entries) * step // 7], reading.task, reading.root) for step in (0, 3, 5)]
            yield "\n  ".join(lines)
