"""Readings that need no flag: a known set, a table that lies in the folder, or folders that fit a stated pattern."""

import os
import re

from fedstyle.readers.domain import Reading, class_name
from fedstyle.readers.files import SPLITS, Folder, Parts, plain, split_of
from fedstyle.readers.known import CLASS_SETS, read_known
from fedstyle.readers.labelled import by_lists, tables_at
from fedstyle.readers.patterns import BARE, MARKET, PERSON, STATED, Stated, is_camera, said_by
from fedstyle.readers.rivals import odd_folders, people_in_classes, rival_people

MARKET_FOLDERS = ("bounding_box_train", "bounding_box_test")


def laid_out(folder: Folder, task: str | None, depth: int = 4) -> list[Reading]:
    table = None if folder.folder(*MARKET_FOLDERS) else tables_at(folder, task)  # beside those, it must be named
    if table and not table.task_is_a_guess:
        return [table]
    reading = read_known(folder) or by_splits(folder, task)
    if table:  # of mere labels, which give way to names that say people and cameras
        reading = reading or by_names(folder, {"": folder}, task)
        return [reading if reading and not reading.task_is_a_guess else table]
    if reading:
        return [reading]
    children = folder.folders if depth and len(folder.folders) <= 50 else []
    return [reading for child in children for reading in laid_out(child, task, depth - 1)]


def unsplit(folder: Folder, task: str | None, depth: int = 4) -> list[Reading]:
    filled = [child for child in folder.folders if child.images]
    if len(filled) == 1 and len(filled[0].images) == len(folder.images):
        return unsplit(filled[0], task, depth - 1) if depth else []
    reading = by_names(folder, {"": folder}, task)
    if reading and reading.task_is_a_guess and task != "reid":
        reading = by_lists(folder) or reading
    if reading and len({entry.label for entry in reading.entries}) > 1:
        return [reading]
    if not depth or any(split_of(child.name) for child in filled):  # one split alone is not the set
        return []
    return [reading for child in filled for reading in unsplit(child, task, depth - 1)]


def by_splits(root: Folder, task: str | None) -> Reading | None:
    folders = {split: root.folder(*names) for split, names in SPLITS.items()}
    test = folders["gallery"]
    if test and test.folder(*SPLITS["query"]) and test.folder("gallery"):
        folders |= {"query": test.folder(*SPLITS["query"]), "gallery": test.folder("gallery")}
    if folders["train"] and folders["train"] in (root.folder("train_all"), root.folder("trainval")):
        folders["val"] = None  # its images are in there
    places = {split: folder.unwrapped() for split, folder in folders.items() if folder and folder.images}
    only_people = "query" in places or root.folder(*MARKET_FOLDERS)
    reading = by_names(root, places, "reid" if only_people else task)
    if reading is None:
        return None
    reading.task_is_a_guess &= not only_people
    variant = {plain(root.name), plain(root.path.resolve().name)} & {"detected", "labeled"}
    if variant:
        reading.layout = f"CUHK03-NP ({variant.pop()})"
    elif root.file("list_train.txt") and reading.layout == MARKET.title:
        reading.layout = "MSMT17 (Market-style copy)"
    stated = next(filter(None, (fitting(place, reading.task) for place in places.values())))
    names = {os.path.basename(entry.path) for entry in reading.entries}
    for other in root.folders:  # copies of what was read are no loss, nor is train/ beside train_all/
        if other not in map(root.folder, sum(SPLITS.values(), ())):
            fit = (parts for parts, _ in other.images if parts[-1] not in names and said_by(stated.pattern, parts))
            reading.unplaced += [(other.name, *parts) for parts in fit]
    return reading


def fitting(folder: Folder, task: str | None) -> Stated | None:
    """The first pattern that fits most of a folder's images. On request, any folders but cameras are classes."""
    classes = task == "classification" and not any(is_camera(child.name) for child in folder.folders)
    paths = [parts for parts, _ in folder.images[:: len(folder.images) // 1000 + 1]]
    for stated in (BARE, *STATED) if classes else (*STATED, BARE):
        if 2 * sum(said_by(stated.pattern, parts) is not None for parts in paths) > len(paths):
            return stated
    return None


def by_names(root: Folder, places: dict[str, Folder], task: str | None) -> Reading | None:
    """Each split's folder by the pattern that fits it, with a doubt if that is not the only way to read it."""
    fits = {split: fitting(folder, task) for split, folder in places.items()}
    if not any(fits.values()):
        return None
    main = next((stated for stated in fits.values() if stated and stated is not BARE), BARE)
    reading = Reading(root.path, main.title, known=main.known, by_camera=main.by_camera)
    if main is BARE:
        reading = bare(root, {parts[0] for place in places.values() for parts, _ in place.images if parts[1:]}, task)
    paths: dict[str, Parts] = {}
    for split, folder in places.items():
        if split == "val" and not fits[split] and fits.get("gallery") is BARE:
            continue  # beside a test split, one with no labels is left out
        for parts, path in folder.images:
            said = said_by((fits[split] or main).pattern, parts)
            if said and reading.task != "reid":
                said = said._replace(label=class_name(parts[0]))
            reading.add(path, said and said._replace(split=split))
            paths[path] = parts
    if not reading.entries or (main.known and main is not MARKET):
        return reading
    read = [paths[entry.path] for entry in reading.entries]
    rival = odd_folders([entry.label for entry in reading.entries], views=task != "classification")
    if reading.task == "reid":
        rival = rival or rival_people(read, reading.entries, main is MARKET and like_market(root, read))
    elif not task and not reading.known:
        rival = rival or people_in_classes(read)
    reading.doubt = rival or reading.doubt
    return reading


def like_market(root: Folder, paths: list[Parts]) -> bool:
    """Whether the first number of a name is the person: by Market's folders, or as it is long, like that of 0002_c1.
    Without a query, 0001_c1_0017 could be read from either end."""
    if root.folder(*MARKET_FOLDERS) or root.name in MARKET_FOLDERS:
        return True
    long = r"([0-9]{4,6}|0[0-9]{6,})_" + ("" if root.folder(*SPLITS["query"]) else r"(?!c[0-9]+_[0-9]{4,}\.)")
    return all(re.match(long, parts[-1]) for parts in paths)


def bare(root: Folder, names: set[str], task: str | None) -> Reading:
    """Bare folders are people if they say so, and classes if they are words or the ten digits. Other numbers could be
    either, or cameras."""
    known = any(re.fullmatch(CLASS_SETS, plain(part)) for part in root.path.absolute().parts[-4:-1])
    if task == "reid" or (not task and all(re.fullmatch(rf"{PERSON}\d+", plain(name)) for name in names)):
        return Reading(root.path, "a folder per identity", task_is_a_guess=True)
    reading = Reading(root.path, "class folders", "classification", known=known, task_is_a_guess=True)
    if not task and not known and all(map(str.isdigit, names)) and names != set("0123456789"):
        reading.doubt = "its numbered folders may be people, classes or cameras. --task can say people or classes"
    return reading
