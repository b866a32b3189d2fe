"""What every reading must pass, whether a stated pattern, the user's pattern or a table made it."""

import json
from pathlib import Path

import pytest
from trees import agrees, lay, offered, sizes, three_splits, touch

from fedstyle.errors import UserError
from fedstyle.readers.layouts import read_domain, read_domains


def as_table(root, truth, split=lambda path: "train"):
    rows = [f"{path},{person},{camera},{split(path)}" for path, (person, camera) in truth.items()]
    return touch(root / "table.csv", "\n".join(["path,identity,camera,split", *rows]))


def refusal(name, home, **options):
    with pytest.raises(UserError) as error:
        read_domain(str(name), home, **options)
    return str(error.value)


@pytest.mark.parametrize(
    "form",
    ["{p:04}/cam{c}_{s}.jpg", "{p:04}/cam{c}/{s}.jpg", "cam{c}/{p:04}/{s}.jpg", "cam{c}_person{p}_{s}.jpg"],
)
def test_a_stated_person_is_read_beside_any_number_of_shots(form, tmp_path):
    truth = lay(tmp_path, form, range(1, 4), shots=range(12))
    domain = read_domain(str(tmp_path), Path())
    assert agrees(domain, truth, 1) and agrees(domain, truth, 2)


@pytest.mark.parametrize(
    "form",
    [
        "cam{c}/{s:03}_{p:03}.jpg",
        "cam{c}/{p:03}_{s:03}.jpg",
        "{s:04}_c{c}_{p:04}.jpg",
        "{s:06}_c{c}_{p:04}.jpg",
        "{p:04}_c{c}_{s:04}.jpg",
    ],
)
def test_either_number_could_be_the_person(form, tmp_path):
    truth = lay(tmp_path / "mine", form, range(1, 9), shots=range(1, 7))
    message = refusal("mine", tmp_path)
    domains = [read_domains(["mine"], tmp_path, patterns=[flag])[0] for flag in offered(message)]
    assert [agrees(domain, truth, 1) for domain in domains] == [True, False] and message.count(": identity") == 6


@pytest.mark.parametrize(
    ("query", "message"), [("{p:04}/img{c}.jpg", "has no camera"), ("{p:04}/cam_{L}/0.jpg", "may be one")]
)
def test_cameras_are_on_both_sides_and_spelt_alike(query, message, tmp_path):
    lay(tmp_path / "query", query), lay(tmp_path / "gallery", "{p:04}/cam_{L}_{s}.jpg")
    assert message in refusal(tmp_path, Path())


def test_a_table_or_a_pattern_may_not_spell_a_camera_in_two_ways(tmp_path):
    truth = {path: (p, f"cam{c}") for path, (p, c) in lay(tmp_path / "query", "cam{c}/{p}_{s}.jpg").items()}
    truth |= lay(tmp_path / "gallery", "{c}/{p}_{s}.jpg")
    assert "may be one" in refusal(tmp_path, Path(), pattern="{camera}/{identity}_#")
    assert "may be one" in refusal(as_table(tmp_path, truth, lambda path: Path(path).parts[-3]), Path())


@pytest.mark.parametrize(("label", "count"), [("new_whale", 40), ("Unknown", 4)])
def test_strangers_are_not_one_identity(label, count, tmp_path):
    truth = lay(tmp_path / "mine", "{name}/cam{c}_img{s}.jpg")
    strangers = lay(tmp_path / "mine", label + "/cam1_img{s}.jpg", [0], [1], range(count))
    table = as_table(tmp_path, truth | dict.fromkeys(strangers, (label, 1)))
    for name, pattern in (("mine", None), ("mine", "{identity}/cam{camera}_*"), (table, None)):
        message = refusal(name, tmp_path, pattern=pattern)
        assert label.lower() in message.lower() and not offered(message)
    for meant in ("mine=trusted", "mine=trusted:{identity}/*"):
        assert read_domains(["mine"], tmp_path, patterns=[meant])[0].counts()["train_identities"] == 13
    table.unlink(), (tmp_path / "mine" / label).rename(tmp_path / "mine/-1")
    assert sizes(read_domain("mine", tmp_path))[0] == 48


def test_distractors_in_the_gallery_are_not_outsized(tmp_path):
    three_splits(tmp_path, "{p:04}_c{c}_{s}.jpg"), lay(tmp_path / "gallery", "0000_c{c}_{s}.jpg", [0], shots=range(40))
    assert sizes(read_domain(str(tmp_path), Path())) == (32, 8, 104)


def test_numbers_that_repeat_across_scenes(tmp_path):
    truth = lay(tmp_path / "mine/east", "{p}_c{c}_{s}.jpg") | lay(tmp_path / "mine/west", "{p}_c{c}_{s}.jpg")
    assert "recur in east, west" in refusal("mine", tmp_path, pattern="{identity}_c{camera}_#")
    flags = ["mine={identity}_c{camera}_#", offered(refusal("mine", tmp_path))[0]]
    (domain,) = read_domains(["mine"], tmp_path, patterns=flags)
    assert domain.counts()["train_identities"] == 24 and len(domain.cameras()) == 4
    assert agrees(read_domain("mine", tmp_path, pattern="*/{identity}_c{camera}_#"), truth, 1)
    assert "recur in east, west" in refusal(as_table(tmp_path, truth), Path())
    assert agrees(read_domain("table.csv", tmp_path, pattern="trusted"), truth, 1)


@pytest.mark.parametrize(
    "form", ["{p:06}_s0Z_c{c:02}_f{n:06}.jpg", "scene0Z/{p}_c{c}_{s}.jpg", "siteZ/cam{c}/{p}/{s}.jpg"]
)
def test_scenes_are_offered_with_their_own_people_their_own_cameras_or_neither(form, tmp_path):
    for scene in "12":
        lay(tmp_path / "mine", form.replace("Z", scene))
    domains = [read_domains(["mine"], tmp_path, patterns=[flag])[0] for flag in offered(refusal("mine", tmp_path))]
    counts = [(domain.counts()["train_identities"], len(domain.cameras())) for domain in domains]
    assert [each for each in counts if each[0] in (12, 24)] == [(24, 4), (12, 4), (12, 2)]


@pytest.mark.parametrize("form", ["cam{c}/{p}_{s}.jpg", "{p}/{t}/{s}.jpg", "clip{c}{s}/{p}.jpg"])
def test_a_tables_folders_of_cameras_people_or_clips_are_no_scenes(form, tmp_path):
    truth = lay(tmp_path, form)
    assert agrees(read_domain(str(as_table(tmp_path, truth)), Path()), truth, 1)


LISTS = {  # by whether they agree with the folders
    "files.txt": (True, lambda rows: "".join(f"{path}\n" for path, _, _ in rows)),
    "labels.txt": (True, lambda rows: "My labels\n" + "".join(f"{path} {p} {c}\n" for path, p, c in rows)),
    "MD5SUMS": (True, lambda rows: "".join(f"{p * 99 + c:032x} *{path}\n" for path, p, c in rows)),
    "half.txt": (False, lambda rows: "".join(f"{path}\n" for path, _, _ in rows[::2])),
    "merged.dat": (False, lambda rows: "".join(f"{path};{p // 2}\n" for path, p, _ in rows)),
    "stems.txt": (False, lambda rows: "".join(f"{Path(path).stem} {p // 2}\n" for path, p, _ in rows)),
    "ids.txt": (False, lambda rows: "".join(f"{i} {row[0]}\n" for i, row in enumerate(rows))),
    "sides.txt": (False, lambda rows: "".join(f"{path} {'train' if p < 7 else 'test'}\n" for path, p, _ in rows)),
    "flat.json": (False, json.dumps),
    "tall.json": (False, lambda rows: json.dumps([{"file": path, "who": p} for path, p, _ in rows], indent=1)),
    "all.xml": (False, lambda rows: "".join(f'<i name="{path}" who="{p // 2}"/>\n' for path, p, _ in rows)),
}


@pytest.mark.parametrize("place", ["mine", ".", "mine/notes", "annotations"])
@pytest.mark.parametrize("name", LISTS)
def test_a_text_file_that_names_the_images_must_agree(name, place, tmp_path):
    truth = lay(tmp_path / "mine", "{p:04}/cam{c}_{n}.jpg", range(4, 10))
    agree, write = LISTS[name]
    touch(tmp_path / place / name, write([(str(Path(f).relative_to(tmp_path)), *who) for f, who in truth.items()]))
    if agree:
        assert agrees(read_domain("mine", tmp_path), truth, 1)
    else:
        message = refusal("mine", tmp_path)
        assert message.count(f"{name} has: ") == 3 and not offered(message)
        assert agrees(read_domain("mine", tmp_path, pattern="trusted"), truth, 1)


def test_shipped_files_and_another_domains_lists_stop_nothing(tmp_path):
    truth = three_splits(tmp_path / "veri", "{p:04}_c{c:03}_{s}.jpg", ("image_train", "image_query", "image_test"))
    touch(tmp_path / "veri/train_label.xml", " ".join(truth))
    assert sizes(read_domain("veri", tmp_path)) == (32, 8, 24)
    lay(tmp_path / "art", "{name}/pic_{c}.jpg"), lay(tmp_path / "photo", "{name}/pic_{c}.jpg")
    touch(tmp_path / "lists/chosen.txt", "".join(f"photo/{name}/pic_1.jpg 1\n" for name in ("bo", "cy", "di")))
    assert sizes(read_domain("art", tmp_path)) == (24, 24) and "chosen.txt" in refusal("photo", tmp_path)


@pytest.mark.parametrize("pattern", [None, "{identity}_c{camera}_#"])
def test_images_outside_every_split_are_not_passed_over(pattern, tmp_path):
    three_splits(tmp_path, "{p:04}_c{c}_{s}.jpg"), lay(tmp_path / "gt_bbox", "{p:04}_c{c}_7.jpg")
    assert read_domain(str(tmp_path), Path(), pattern=pattern).left_out == {"gt_bbox": 24}
    (tmp_path / "gt_bbox").rename(tmp_path / "more")
    assert "24 images are named like the rest" in refusal(tmp_path, Path(), pattern=pattern)


@pytest.mark.parametrize("link", ["mine", "mine/gallery", "mine/train/0020", "mine/extra"])
def test_a_link_to_nothing_is_named(link, tmp_path):
    if link != "mine":
        lay(tmp_path / "mine/train", "{p:04}/cam{c}_{s}.jpg")
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    assert f"{link} is a link to" in refusal("mine", tmp_path)
