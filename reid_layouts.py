"""Readers of re-ID layouts. Each takes a folder, and returns its domain or None if the folder is something else."""

import json
import os
import re
from pathlib import Path

from domain import Domain, Sample
from errors import UserError, some
from files import Folder, fold, parse_text, plain, read_list, table_rows, whole_number

SPLIT_NAMES = {
    "train": ("bounding_box_train", "train", "image_train", "training", "trainval", "val", "validation"),
    "query": ("query", "image_query", "probe"),
    "gallery": ("bounding_box_test", "gallery", "test", "image_test"),
}
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "identity": ("identity", "pid", "personid", "person", "id"),
    "camera": ("camera", "cam", "camid", "cameraid"),
    "split": ("split", "subset", "set"),
}
MARKET_NAME = re.compile(r"(-1|[0-9]+)_c([0-9]+)", re.IGNORECASE)  # 0002_c1s1_000451_03.jpg
MSMT17_NAME = re.compile(r"([0-9]+)_[0-9]+_([0-9]+)_[0-9]{4}[a-z]", re.IGNORECASE)  # 0000_045_12_0303morning_0006_2.jpg
CAMERA = re.compile(r"(?:^|[\W_])c(?:am(?:era)?[ _-]?)?([0-9]+)(?![0-9])(?:s[0-9]|[\W_]|$)", re.IGNORECASE)
NO_VALUE = re.compile(r"|NaN|nan|NA|N/A|NULL|null|None|#[A-Z/0]+[!?]?")  # as pandas, R, SQL and spreadsheets write it
JUNK = "-1"


def empty(root: Path, layout: str) -> Domain:
    return Domain(root, layout, "reid", {split: [] for split in SPLIT_NAMES})


def parse_name(path: str) -> Sample | None:
    """Only the file's own name is read, never a folder above it."""
    name = os.path.basename(path)
    match = MARKET_NAME.match(name) or MSMT17_NAME.match(name)
    return Sample(path, whole_number(match[1]), whole_number(match[2])) if match else None


def in_identity_folder(parts: tuple[str, ...], path: str) -> Sample:
    """IDENTITY/image, with the camera in the image's name (c3, cam3) or as a folder between the two."""
    camera = next((whole_number(match[1]) for part in parts[:0:-1] if (match := CAMERA.search(part))), None)
    named = parse_name(path)
    return Sample(path, whole_number(fold(parts[0])), named.camera if named else camera or fold("/".join(parts[1:-1])))


def check_folders_agree(folder: Folder, named: list[tuple[str, str]]) -> None:
    """In alice/001_c1.jpg, is the identity alice or 1? `named` has each image's subfolder and the number in its name.
    The numbers are trusted if the subfolders are cameras, or if they only group whole identities."""
    pairs = {(subfolder, number) for subfolder, number in named if not CAMERA.search(subfolder)}
    subfolders, numbers = {subfolder for subfolder, _ in pairs}, {number for _, number in pairs}
    if 1 < len(subfolders) < len(pairs) and (len(numbers) < len(pairs) or len(numbers) == len(named)):
        raise UserError(
            f"in {folder.path}, the identities may be the subfolders ({some(sorted(subfolders), 3)}) or the numbers "
            "that start the images' names, and the two disagree. Rename the images like cam1_001.jpg if it is the "
            "subfolders, or move the images out of them if it is the numbers."
        )


def read_split(domain: Domain, split: str, folder: Folder) -> None:
    """Images with Market-style names, or else a folder per identity."""
    found = [(parts, path, parse_name(path)) for parts, path in folder.unwrapped().walk()]
    by_name = not folder.unwrapped().folders or 2 * sum(named is not None for *_, named in found) > len(found)
    if by_name:
        nested = [(parts[0], named.label) for parts, _, named in found if named and len(parts) > 1]
        check_folders_agree(folder, nested)
    else:
        domain.layout = "a folder per identity"
    for parts, path, named in found:
        sample = named if by_name else in_identity_folder(parts, path) if len(parts) > 1 else None
        if sample is None:
            domain.misnamed.append(f"{path} (its name is not like 0002_c1_x.jpg, nor is it in an identity's folder)")
        elif sample.label != JUNK:
            domain.splits[split].append(sample)


def split_folders(root: Folder, reid: bool = False) -> Domain | None:
    """Market-1501, CUHK03-NP and their like. Plain train and test folders count only with Market-style names or if
    the task is known, since classification sets have them too."""
    folders = {split: root.folder(*names) for split, names in SPLIT_NAMES.items()}
    if not any(folders.values()):
        return None
    if not (reid or root.folder("bounding_box_train", "bounding_box_test", "gallery", *SPLIT_NAMES["query"])):
        paths = (path for folder in folders.values() if folder for _, path in folder.walk())
        if not any(map(parse_name, paths)):
            return None
    variant = next((v for v in ("detected", "labeled") if v in map(plain, (root.name, root.path.resolve().name))), None)
    domain = empty(root.path, f"CUHK03-NP ({variant})" if variant else "Market-style")
    for split, folder in folders.items():
        if folder:
            read_split(domain, split, folder)
    if (validation := root.folder("val", "validation")) and validation is not folders["train"]:
        read_split(domain, "train", validation)
    return domain


def identity_folders(root: Folder) -> Domain:
    """A folder with no splits: all of it trains, or, as a target, every image queries all the others."""
    domain = empty(root.path, "Market-style")
    read_split(domain, "train", root)
    domain.layout += ", unsplit"
    domain.splits["query"] = domain.splits["gallery"] = domain.splits["train"]
    return domain


def msmt17(root: Folder) -> Domain | None:
    lists = {name: root.file(f"list_{name}.txt") for name in ("train", "val", "query", "gallery")}
    if not any(lists.values()):
        return None
    if root.folder("bounding_box_train", "bounding_box_test", "query"):
        renamed = split_folders(root)  # its folders hold the lists' images, whether or not the lists were renamed too
        assert renamed is not None
        renamed.layout = "MSMT17 (Market-style copy)"
        return renamed
    domain = empty(root.path, "MSMT17 V2" if root.folder("mask_train_v2", "mask_test_v2") else "MSMT17 V1")
    for name, path in lists.items():
        part = "train" if name in ("train", "val") else "test"
        folder = root.folder(f"mask_{part}_v2", part)
        if folder and not path:
            domain.notes.append(f"list_{name}.txt is missing")
        elif path and not folder:
            domain.notes.append(f"{path.name} is not used: there is no {part}/ or mask_{part}_v2/ beside it")
        elif path and folder:
            for file, identity in read_list(path, folder.unwrapped()):
                if named := parse_name(file):
                    domain.splits["train" if part == "train" else name].append(named._replace(label=identity))
                else:
                    domain.misnamed.append(f"{file} (its name does not say its camera, as MSMT17's do)")
    return domain


def cuhk02(root: Folder) -> Domain | None:
    """Pairs P1-P4 train. In P5, cam1 queries cam2. Identity numbers restart in each pair."""
    pairs = {n: pair.unwrapped() for n in range(1, 6) if (pair := root.folder(f"P{n}"))}
    if not any(pair.folder("cam1", "cam2") for pair in pairs.values()):
        return None
    if any(re.fullmatch(r"p(?![1-5]$)[0-9]+", plain(folder.name)) for folder in root.folders):
        return None  # with a p6, these are people and not camera pairs
    domain = empty(root.path, f"CUHK02 ({', '.join(f'P{n}' for n in pairs)})")
    for n, pair in pairs.items():
        for parts, path in pair.walk():
            camera, identity = plain(parts[0]), re.match(r"([0-9]+)_", parts[-1])
            if identity and camera in ("cam1", "cam2"):
                split = "train" if n < 5 else "query" if camera == "cam1" else "gallery"
                domain.splits[split].append(Sample(path, f"P{n}/{int(identity[1])}", f"P{n}/{camera}"))
            else:
                domain.misnamed.append(f"{path} (expected cam1/ or cam2/, and a name like 001_00001.png)")
    return domain


def cuhk03_classic(root: Folder) -> Domain | None:
    """Split 0. A test identity's last image in each camera is a query, and is in the gallery only if it is alone."""
    images, meta, splits = root.folder("images"), root.file("meta.json"), root.file("splits.json")
    if not (images and meta and splits):
        return None
    domain = empty(root.path, "CUHK03 (classic 1,367/100, split 0)")
    try:
        identities, split = parse_text(meta, json.loads)["identities"], parse_text(splits, json.loads)[0]
        for name, key in (("train", "trainval"), ("query", "query"), ("gallery", "gallery")):
            for identity in split[key]:
                for camera, files in enumerate(identities[identity]):
                    for file in {"train": files, "query": files[-1:], "gallery": files[:-1] or files}[name]:
                        path = images.unwrapped().resolve(file) or str(images.path / file)
                        domain.splits[name].append(Sample(path, str(identity), str(camera)))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{meta} and {splits.name} are not the files that open-reid writes ({error!r})") from error
    return domain


def csv_file(path: Path, root: Folder) -> Domain | None:
    """Paths are relative to the file's folder. Without a split column, all of it trains."""
    splits = {plain(name): split for split, names in SPLIT_NAMES.items() for name in names}

    def parse(text: str) -> Domain | None:
        if (rows := table_rows(text, COLUMNS, needed=2)) is None:
            return None
        domain, seen = empty(path, "CSV"), dict[tuple[str, str], int]()
        if rows and "split" not in rows[0][1]:
            domain.notes.append("it has no split column, so all its images are for training")
        for line, row in rows:
            where = f"{path}, line {line}"
            if blank := [column for column, cell in row.items() if NO_VALUE.fullmatch(cell)]:
                raise UserError(f"{where}: the {blank[0]} is {row[blank[0]] or 'empty'}. Fill it in, or drop the row.")
            if (split := splits.get(plain(row.get("split", "train")))) is None:
                raise UserError(f"{where}: the split {row['split']!r} is not train, query or gallery")
            if (file := root.resolve(row["path"])) is None:
                raise UserError(f"{where}: there is no file {row['path']} (paths start from {root.path})")
            if seen.setdefault((file, split), line) != line:
                raise UserError(f"{where}: {row['path']} is already on line {seen[file, split]}")
            identity, camera = (whole_number(fold(row.get(column, ""))) for column in ("identity", "camera"))
            if identity != JUNK:
                domain.splits[split].append(Sample(file, identity, camera))
        return domain

    return parse_text(path, parse)


def csv_in(root: Folder) -> Domain | None:
    """Beside Market's own folders a table is taken for someone's notes, and is read only if it is named directly."""
    if root.folder("bounding_box_train", "bounding_box_test"):
        return None
    tables = [root.path / name for name in root.files if name.lower().endswith((".csv", ".tsv"))]
    domains = [domain for path in tables if (domain := csv_file(path, root))]
    if len(domains) > 1:
        raise UserError(f"{root.path} has several image lists. Name one: {', '.join(str(d.root) for d in domains)}")
    return domains[0] if domains else None
