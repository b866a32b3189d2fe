"""The reader of classification layouts: class folders, alone, under split folders, or with PACS's lists."""

import contextlib
from pathlib import Path

from domain import Domain, Sample
from errors import UserError
from files import Folder, fold, plain, read_list
from images import decode

SPLIT_FOLDERS = ("train", "val", "crossval", "validation", "test", "full")
BROKEN_SKETCH = "n02103406_4068-1.png"  # damaged in Dassl's copy of PACS, whose loader leaves it out


def class_name(folder: str) -> str:
    return "_".join(fold(folder).replace("-", " ").split())


def a_split(root: Folder) -> Folder | None:
    """A split folder, if there is one. A folder called train with no subfolders is a class of vehicles."""
    return next((split for name in SPLIT_FOLDERS if (split := root.folder(name)) and split.folders), None)


def read_classes(domain: Domain, folder: Folder | None) -> list[Sample]:
    samples = []
    for parts, path in folder.unwrapped().walk() if folder else ():
        if len(parts) > 1:
            samples.append(Sample(path, class_name(parts[0])))
        else:
            domain.misnamed.append(f"{path} (it is in no class's folder)")
    return samples


def pacs_lists(root: Folder) -> dict[str, Path]:
    """DOMAIN_train_kfold.txt and its like, up to two folders above the domain or in a folder of splits there."""
    for above in root.path.absolute().parents[:2]:
        with contextlib.suppress(UserError):  # a folder above the data need not be readable
            parent = Folder(above)
            for folder in [parent, *(child for child in parent.folders if "split" in plain(child.name))]:
                names = {split: f"{root.name}_{split}_kfold.txt" for split in ("train", "crossval", "test")}
                if lists := {split: path for split, name in names.items() if (path := folder.file(name))}:
                    return lists
    return {}


def read_pacs_list(domain: Domain, path: Path) -> list[Sample]:
    """Classes are named by their folders. The list's numbers, 1-based or not, need only agree with those."""
    samples, names = [], dict[str, str]()
    for file, number in read_list(path, Folder(domain.root.absolute().parent)):
        name = class_name(Path(file).parent.name)
        if names.setdefault(number, name) != name:
            raise UserError(f"{path}: label {number} is given to both {names[number]} and {name}, at {file}")
        try:
            if file.endswith(BROKEN_SKETCH):
                decode(file, (1, 1))
            samples.append(Sample(file, name))
        except UserError:
            domain.notes.append(f"left out {BROKEN_SKETCH}, which is known to be damaged")
    return samples


def class_folders(root: Folder) -> Domain:
    """As in Dassl, a source trains on its train split. A target is tested on its test folder if it has one, and
    otherwise on all its images."""
    domain = Domain(root.path, "class folders", "classification", {})
    if a_split(root):
        train = read_classes(domain, root.folder("train", "full"))
        test = read_classes(domain, root.folder("test"))
        domain.layout += ", tested on test/" if test else ", tested on all splits"
        test = test or train + read_classes(domain, root.folder("val", "crossval", "validation"))
    elif lists := pacs_lists(root):
        domain.layout += " with PACS split lists"
        listed = {split: read_pacs_list(domain, path) for split, path in lists.items()}
        train = listed.get("train", [])
        test = list({sample for samples in listed.values() for sample in samples})
    else:
        train = test = read_classes(domain, root)
    domain.splits = {"train": train, "test": test}
    return domain
