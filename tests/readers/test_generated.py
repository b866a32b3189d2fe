"""Layouts drawn at random are read rightly or refused. FEDSTYLE_LAYOUTS sets how many are drawn."""

import os
import random
import shutil

from trees import accounted, agrees, lay, offered, touch

from fedstyle.errors import UserError
from fedstyle.readers.layouts import read_domain, read_domains

PEOPLE = ["{p:04}", "{p:03}", "{p}", "person{p}", "{name}"]
CAMERAS = ["cam{c}", "c{c}", "{L}", "{c}", "{c:03}", "{place}"]
SHOTS = ["{s}", "{s:03}", "f{n:05}", "{n}"]
ORDERS = ["P/C/S", "C/P/S", "P/C_S", "P/S_C", "C/P_S", "C/S_P", "C/P", "P_C_S", "C_P_S", "S_C_P", "P/T/C_S", "C/T/P_S"]
ORDERS += ["C/C-P-S", "P/P_C_S", "Z/C/P_S", "Z/P/C_S", "Z/P_C_S", "Z/C_P_S"]  # a tracklet is T, and a scene is Z


def outcome(seed, home):
    rng = random.Random(seed)
    order, person, camera, shot = map(rng.choice, (ORDERS, PEOPLE, CAMERAS, SHOTS))
    shot = "{s:04}" if person == PEOPLE[0] and rng.random() < 0.3 else shot
    people, cameras = range(1, rng.choice([5, 7, 12, 16]) + 1), range(1, rng.choice([2, 3, 4]) + 1)
    shots = range(1, rng.choice([2, 3, 6, 12]) + 1) if "S" in order else [1]
    split, task = rng.choice(["train/", ""]), rng.choice(["reid", None])
    if order == "C/P" and camera == "{place}" and person in PEOPLE[:3]:
        task = "reid"  # without it, gate/017.jpg is cat/017.jpg in all but the word
    truth, root = {}, home / "mine"
    for scene in ("east", "west") if "Z" in order else ("",):
        parts = {"P": person, "C": camera, "S": shot, "T": "{t:04}", "Z": scene}
        form = split + "".join(parts.get(mark, mark) for mark in order) + ".jpg"
        truth |= {path: ((scene, p), (scene, c)) for path, (p, c) in lay(root, form, people, cameras, shots).items()}
    for path in rng.sample(sorted(truth), len(truth) // 8 * rng.randrange(2)):
        os.remove(path)
        del truth[path]
    if split:
        touch(root / "plots/loss.png"), touch(root / "meta/extra/people.xlsx")

    def is_right(domain):
        unknown = not any(sample.camera for sample in domain.splits["train"])
        whole = len(domain.splits["train"]) == len(truth)
        return whole and agrees(domain, truth, 1) and (unknown or agrees(domain, truth, 2))

    try:
        domain = read_domain("mine", home, task)
    except UserError as error:
        cured = [read_domains(["mine"], home, task, patterns=[flag])[0] for flag in offered(error)]  # none is refused
        assert "CSV" in str(error)
        return "refused, with the right flag" if any(map(is_right, cured)) else "refused", form
    counted = not split or (accounted(domain) == len(truth) + 1 and "1 in plots/" in str(domain))
    counted = counted and (not split or "people.xlsx" in str(domain))
    return "read" if is_right(
        domain
    ) and counted else "misread", f"{form} {task} {len(people)} {len(cameras)} {len(shots)}"


def test_a_generated_layout_is_read_rightly_or_refused(tmp_path):
    outcomes = {"read": [], "refused, with the right flag": [], "refused": [], "misread": []}
    for seed in range(int(os.environ.get("FEDSTYLE_LAYOUTS", 60))):
        verdict, form = outcome(seed, tmp_path)
        outcomes[verdict].append(form)
        shutil.rmtree(tmp_path / "mine")
    print(
        {verdict: len(forms) for verdict, forms in outcomes.items()},
        outcomes["refused"][:25],
        *outcomes["misread"],
        sep="\n",
    )
    assert outcomes["misread"] == []
    assert len(outcomes["read"]) > 5 and len(outcomes["refused, with the right flag"]) > 5 * len(outcomes["refused"])
