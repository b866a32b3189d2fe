"""What the names of folders and images say, and when taking folders for people or classes is implausible."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence

from domain import Sample
from errors import UserError, some
from files import Folder, fold, plain, whole_number

Parts = tuple[str, ...]  # an image's path below a split's folder

MARKET_NAME = re.compile(r"(-1|[0-9]+)_c([0-9]+)", re.IGNORECASE)  # 0002_c1s1_000451_03.jpg
MSMT17_NAME = re.compile(r"([0-9]+)_[0-9]+_([0-9]+)_[0-9]{4}[a-z]", re.IGNORECASE)  # 0000_045_12_0303morning_0006_2.jpg
# Elsewhere in an image's name: c3 or cam3, then cam_a, then person07, then 007_45.bmp.
CAMERA = re.compile(r"(?:^|[\W_])c(?:am(?:era)?[ _-]?)?([0-9]+)(?![0-9])(?:s[0-9]|[\W_]|$)", re.IGNORECASE)
LETTERED_CAMERA = re.compile(r"(?:^|[\W_])cam(?:era)?(?:[ _-]|(?=[a-d]))([a-z])[\W_]", re.IGNORECASE)
PERSON = re.compile(r"(?:^|[\W_])(?:person|identity|pid|ped|id|p)[ _-]?([0-9]+)(?:[\W_]|$)", re.IGNORECASE)
LEADING_NUMBER = re.compile(r"([0-9]{1,6})[_-]")  # a longer one is a date or a time

IDENTITY_FOLDER = re.compile(r"0\d{2,}|(id|pid|identity|p|person|ped)\d+")
CAMERA_FOLDER = re.compile(r"(.*[\W_])?(cam|camera|view|cctv)([\W_]*[0-9].*|[\W_]+[a-z]|[a-n])|\w+.body.images")
VIEW_FOLDER = re.compile(  # alone, any of these could be a class
    r"(c|ch|channel)[ _-]?[0-9]+|(cam|camera|view)[\W_].+|.+[\W_](cam|camera|view)"
    r"|front(al)?|back|rear|side|left|right|top|aerial|ground|occluded|partial|whole|holistic"
    r"|visible|rgb|thermal|infrared|ir"
)
SPLIT_FOLDER = re.compile(
    r"(boundingbox|bbox|images?|test)?(train(ing|all|val)?|test(ing)?|val(id|idation)?|crossval|query|queries|probes?"
    r"|gallery)(set|split|images|data)?[0-9]*"
)
ALSO_CLASSES = {"train", "probe", "gallery"}


def is_camera(name: str) -> bool:
    return CAMERA_FOLDER.fullmatch(fold(name)) is not None


def is_view(name: str) -> bool:
    """A camera, or a name that may be one."""
    return is_camera(name) or VIEW_FOLDER.fullmatch(fold(name)) is not None


def are_views(names: Collection[str]) -> bool:
    return 2 * sum(map(is_camera, names)) > len(names) or (bool(names) and all(map(is_view, names)))


def camera_folders(folder: Folder) -> list[Folder]:
    """The subfolders, if it is by camera or view that they divide the images."""
    filled = [child for child in folder.folders if any(child.walk())]
    return [child for child in filled if is_view(child.name)] if are_views([child.name for child in filled]) else []


def numbered(names: Collection[str]) -> bool:
    """Names such as 0007 or person12, or more numbers than there are digits."""
    names = [plain(name) for name in names]
    return bool(names) and (
        all(map(IDENTITY_FOLDER.fullmatch, names)) or (len(names) > 10 and all(map(str.isdigit, names)))
    )


def person_in(name: str) -> str | None:
    """The number in person07_1.jpg, or else the one that starts 007_45.bmp. In 007.jpg it could be a frame's."""
    match = PERSON.search(name) or LEADING_NUMBER.match(name)
    return whole_number(match[1]) if match else None


def parse_name(path: str) -> Sample | None:
    """Only the file's own name is read, never a folder above it."""
    name = os.path.basename(path)
    match = MARKET_NAME.match(name) or MSMT17_NAME.match(name)
    return Sample(path, whole_number(match[1]), whole_number(match[2])) if match else None


def in_identity_folder(parts: Parts, path: str) -> Sample:
    """IDENTITY/image, with the camera in the image's name (c3, cam3, cam_a) or as a folder between the two."""
    camera = next((whole_number(match[1]) for part in parts[:0:-1] if (match := CAMERA.search(part))), None)
    lettered, named = LETTERED_CAMERA.search(parts[-1]), parse_name(path)
    camera = camera or fold("/".join(parts[1:-1]) or (lettered[1] if lettered else ""))
    return Sample(path, whole_number(fold(parts[0])), named.camera if named else camera)


def in_camera_folder(parts: Parts, path: str) -> Sample | None:
    """CAMERA/IDENTITY/image, or CAMERA/image with the identity in its name."""
    if len(parts) > 2:
        identity: str | None = whole_number(match[1] if (match := PERSON.fullmatch(parts[1])) else fold(parts[1]))
    else:
        identity = person_in(parts[-1])
    camera = whole_number(match[1]) if (match := CAMERA.fullmatch(parts[0])) else fold(parts[0])
    return Sample(path, identity, camera) if identity and len(parts) > 1 and is_view(parts[0]) else None


def in_words(path: str) -> Sample | None:
    """A name that spells out both, such as cam1_person07_1.jpg."""
    person, camera = (pattern.search(os.path.basename(path)) for pattern in (PERSON, CAMERA))
    return Sample(path, whole_number(person[1]), whole_number(camera[1])) if person and camera else None


def check_folders_agree(folder: Folder, named: list[tuple[str, str]]) -> None:
    """In alice/001_c1.jpg, is the identity alice or 1? `named` has each image's subfolder and the number in its name.
    The numbers are trusted if the subfolders are cameras, or if they only group whole identities."""
    pairs = {(subfolder, number) for subfolder, number in named if not (CAMERA.search(subfolder) or is_view(subfolder))}
    subfolders, numbers = {subfolder for subfolder, _ in pairs}, {number for _, number in pairs}
    if 1 < len(subfolders) < len(pairs) and (len(numbers) < len(pairs) or len(numbers) == len(named)):
        raise UserError(
            f"in {folder.path}, the identities may be the subfolders ({some(sorted(subfolders), 3)}) or the numbers "
            "that start the images' names, and the two disagree. Rename the images like cam1_001.jpg if it is the "
            "subfolders, or move the images out of them if it is the numbers."
        )


def doubt_labels(paths: Sequence[Parts], views: bool = True) -> str:
    """Why the first folders of these paths are neither people nor classes, or '' if they may be. Without `views`,
    names such as left and right are let through."""
    labels = sorted({parts[0] for parts in paths})
    if cameras := labels if views and are_views(labels) else list(filter(is_camera, labels)):
        return f"the folders {some(cameras)} are named like cameras or views"
    splits = sorted(name for name in {n for parts in paths for n in parts[:-1]} if SPLIT_FOLDER.fullmatch(plain(name)))
    if len(splits) > 1 or set(map(plain, splits)) - ALSO_CLASSES:
        return f"the folders {some(splits)} are named like splits"
    return ""


def doubt_people(paths: Sequence[Parts]) -> str:
    """Why the first folders of these paths are not people, or '' if they may be."""
    people = sorted({parts[0] for parts in paths})
    if splits := [name for name in people if SPLIT_FOLDER.fullmatch(plain(name))]:
        return f"the folders {some(splits)} are named like splits"
    if doubt := doubt_labels(paths):
        return doubt
    # A folder that is numbered like a person, or whose images name their cameras, is not itself a camera.
    likely = numbered(people) or all(any(CAMERA.search(n) or is_camera(n) for n in parts[1:]) for parts in paths)
    folders = {parts[:2] for parts in paths if len(parts) > 2 and not is_view(parts[1])}
    numbers = {(parts[0], person_in(parts[-1]) or "") for parts in paths if not likely}
    for pairs, kind in ((folders, "folders inside them"), (numbers, "numbers in their images' names")):
        inner = Counter(name for _, name in pairs if name)
        recurring = sum(count > 1 for count in inner.values())
        if recurring > len(people) or (pairs is folders and numbered(inner) and not numbered(people)):
            return f"{some(people, 3)} may be cameras or sites, and the people the {kind} ({some(sorted(inner), 3)})"
    few = len(people) <= 3 and len(paths) >= (100 if likely else 8 * len(people))
    if people and (few or (len(people) <= 10 and not likely and len(paths) >= 100 * len(people))):
        return f"{len(paths):,} images would be of only {len(people)} people ({some(people)})"
    return ""


def doubt_cameras(paths: list[Parts]) -> str:
    """Why the people in these CAMERA/... paths cannot be trusted, or '' if they can."""
    cameras = sorted({parts[0] for parts in paths})
    if others := [name for name in cameras if not is_view(name)]:
        return f"{some(others)} lies among folders of cameras, and is not named like one"
    people = [parts[1:] for parts in paths if len(parts) > 2]
    names = [parts[1] for parts in paths if len(parts) == 2]
    # Folders such as c1 or left could be classes, so in them only a clear identity will do.
    clear = all(map(PERSON.search, names)) and (not people or numbered({parts[0] for parts in people}))
    surely_cameras = any(is_camera(name) or "cam" in fold(name) for name in cameras)
    if 2 * sum(person_in(name) is None for name in names) > len(paths) or not (clear or surely_cameras):
        return f"the folders {some(cameras)} are named like cameras or views, and it is not clear who is in each image"
    if not all(map(PERSON.search, names)) and len(cameras) > 1:
        pairs = {(parts[0], person_in(parts[1])) for parts in paths if len(parts) == 2 and person_in(parts[1])}
        if pairs and len(pairs) < len({number for _, number in pairs}) + 2:
            return f"the numbers that start the images' names hardly recur in {some(cameras)}, so may not be people"
    return doubt_people(people)
