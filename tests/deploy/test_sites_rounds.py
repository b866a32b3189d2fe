"""Masked rounds as the server sees them, through faults, changes of data, and sites that come and go."""

# ruff: noqa: F811
import json
import shutil
from collections import defaultdict
from itertools import combinations

import pytest
import torch
from helpers import ROOT, market, metrics, picture, result, same_state, weights, words

pytest.importorskip("nvflare")
from sites_network import QUICK, Network, absences, is_step, is_turn, kits, net  # noqa: F401

from deploy import calls, flare, site, sites
from deploy.kits import command as kits_command
from deploy.masks import add_masks, seed_of
from fedstyle.errors import UserError
from fedstyle.methods.registry import METHODS

STEPS = ("open", "share", "train", "upload", "reveal")


@pytest.fixture(autouse=True)
def masked(net):
    net.plain, net.lifted = False, ["--min-images", 1]


def log_of(net, name):
    return [json.loads(line) for line in (net.home / name / "sent.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("names", "flags", "at_sites"),
    [
        ("abc", ["--method", "dacs+stablefdg"], []),
        ("ab", ["--method", "fedbn", "--target", "t"], []),
        *(
            ("ab", ["--method", name], ["--allow-images"] * (name == "feddg"))
            for name in METHODS
            if METHODS[name].federated
        ),
        ("pq", ["--method", "scaffold", "--clients", 4, "--per-round", 3, "--target", "r"], []),
        ("ab", ["--method", ROOT / "examples/fedavgm.py"], ["--method", ROOT / "examples/fedavgm.py"]),
    ],
    ids=lambda value: str(value[1]).rpartition("/")[2] if isinstance(value, list) and len(value) > 1 else "",
)
def test_a_masked_round_gives_the_average_of_one_process(net, names, flags, at_sites):
    net.names, flags = names, [*flags, "--rounds", 1]
    assert net.run(*flags, at_sites=at_sites) == 0, net.errors
    alone = net.alone(*flags)
    torch.testing.assert_close(weights(net.out), weights(alone), rtol=5e-7, atol=1e-7)
    assert metrics(net.out) == metrics(alone) and result(net.out)["uploaded_bytes"] == result(alone)["uploaded_bytes"]


def step_of(request):
    """Of an upload to three sites, only the last part counts: with it, the server has all."""
    return request["ask"] if request["ask"] in STEPS and request.get("part", 2) == 2 else None


def sums_seen(net):
    """All that the server can unmask from every answer that any site ever gave: {(round, sites): sum}."""
    attempts, latest = defaultdict(lambda: {"masked": {}, "pieces": {}}), {}
    for (name, request), (_, answer) in zip(net.requests, net.answers, strict=True):
        if request["ask"] == "train":
            latest[name] = frozenset(advert["public"] for advert in request["adverts"].values())
            attempts[latest[name]] |= {"round": request["round"] + 1, "sites": "".join(sorted(request["adverts"]))}
        elif "upload" in answer:
            attempts[latest[name]]["masked"].setdefault(name, {})[request["part"]] = answer["upload"]["masked"]
        elif answer.get("pieces"):
            attempts[next(keys for keys in attempts if request["public"] in keys)]["pieces"][name] = answer["pieces"]
    found = {}
    for attempt in attempts.values():
        pieces, uploads = attempt["pieces"], {}
        for name, parts in attempt["masked"].items():
            uploads[name] = torch.cat([*parts.values()])
            if name in pieces:
                add_masks(uploads[name], {pieces[name][name]: -1})
            elif pieces:
                add_masks(uploads[name], {seed_of({other: of[name] for other, of in pieces.items()}): -1})
        for count in range(1, len(uploads) + 1):
            for some in combinations(sorted(uploads), count):
                total = sum(uploads[name][: min(len(uploads[each]) for each in some)] for name in some)
                if total.abs().median() < 2**58:  # with any mask left, it is about 2^62
                    assert "".join(some) == attempt["sites"]
                    assert found.setdefault((attempt["round"], attempt["sites"]), total).equal(total)
    return found


def test_the_server_learns_one_sum_a_round_through_a_restart_at_every_step(net, tmp_path, monkeypatch):
    """At each step a site dies once its answer is made, and then the server does. No bit changes."""
    net.names, flags, seen = "abc", ["--method", "dacs+stablefdg"], []

    def fail(name, request, answer):
        if name == "b" and step_of(request) and request["round"] == 1:
            seen.append(request["ask"])
            if seen.count(request["ask"]) == 1:
                net.join(name)
                raise ConnectionResetError
            if seen.count(request["ask"]) == 2:
                raise UserError("stopped")

    net.after = fail
    status = net.run(*flags)
    for _ in STEPS:
        status = status and net.serve(QUICK, *flags)
    assert status == 0 and not net.errors and all(seen.count(step) > 2 for step in STEPS)
    assert list(sums_seen(net)) == [(1, "abc"), (2, "abc")]
    assert not any(
        isinstance(value, torch.Tensor) for _, of in net.answers for value in of.get("messages", {}).values()
    )

    calm = Network(net.kits, net.data, tmp_path / "calm")
    calm.names, calm.plain = "abc", False
    calm.home.mkdir()
    monkeypatch.setattr(flare, "listen", lambda kit, out: calm.send)
    assert calm.run(*flags) == 0 and net.matches(calm.out)


@pytest.mark.parametrize("server_too", [False, True], ids=["site", "both"])
def test_a_site_that_dies_at_any_step_under_min_sites_leaves_no_second_sum(net, absences, server_too, monkeypatch):
    """In round n, c dies at step n once its answer is made, which the server is taken to have seen."""
    net.names, present, flags = "abc", calls.Caller.present, ["--method", "stablefdg", "--rounds", 5, "--min-sites", 2]

    def die(name, request, answer):
        if name == "c" and step_of(request) and STEPS.index(request["ask"]) == request["round"]:
            del net.sites["c"]
            died.append(request["round"])
            raise UserError("stopped") if server_too else ConnectionResetError

    def come_back(caller, least=1):
        if "c" not in net.sites and any(is_step(ask, "reveal", died[-1] + 1) for _, ask in net.requests):
            net.join("c")
            caller.calls["c"].result(60)
        return present(caller, least)

    net.after, died = die, []
    monkeypatch.setattr(calls.Caller, "present", come_back)
    status = net.run(*flags)
    for _ in STEPS:
        status = status and net.serve(QUICK, *flags)
    assert status == 0 and died == [0, 1, 2, 3, 4]
    assert net.rounds() == ["ab", "ab", "ab", "ab", "abc"]  # once all uploads are in, a and b finish for it
    assert list(sums_seen(net)) == list(enumerate(net.rounds(), 1))


def test_a_server_with_an_older_folder_gets_no_sum_over_other_sites(net, absences, tmp_path):
    net.names = "abc"
    assert net.run("--method", "fedbn", "--rounds", 1) == 0
    shutil.copytree(net.out, tmp_path / "after1")
    assert net.run("--method", "fedbn") == 0
    shutil.move(net.out, tmp_path / "after2")
    shutil.copytree(tmp_path / "after1", net.out)
    net.sites.clear()
    for name in "ab":
        net.join(name)
    assert net.serve(QUICK, "--method", "fedbn", "--min-sites", 2) == 2
    assert "summed already, over a, b, c" in str(net.errors)
    net.errors.clear()
    assert net.run("--method", "fedbn") == 0 and same_state(weights(net.out), weights(tmp_path / "after2"))
    assert list(sums_seen(net)) == [(1, "abc"), (2, "abc")]


def test_no_round_is_drawn_from_one_site(net):
    net.names, flags = "pq", ["--method", "fedavg", "--clients", 4, "--per-round", 2, "--rounds", 6, "--target", "r"]
    assert net.run(*flags) == 0
    drawn = [set(line["clients"]) for line in metrics(net.alone(*flags))]
    assert any(len({name[0] for name in names}) == 1 for names in drawn)
    for names, line in zip(drawn, metrics(net.out), strict=True):
        assert names <= line["clients"].keys() and {name[0] for name in line["clients"]} == {"p", "q"}


def test_a_site_that_diverges_is_left_out_and_the_rest_are_summed(net, monkeypatch):
    net.names, add = "abc", site.Attempt.add

    def spoil(attempt, upload, share):
        add(attempt, upload | ({"variance": torch.tensor(2e9)} if attempt.kit.name == "b" else {}), share)

    monkeypatch.setattr(site.Attempt, "add", spoil)
    assert net.run("--method", "fedavg", "--rounds", 1) == 0
    assert metrics(net.out)[0]["left_out"] == {"b": "its training diverged"} and list(sums_seen(net)) == [(1, "ac")]


def test_what_needs_single_uploads_needs_plain(net, tmp_path, capsys):
    def method(name, body):
        (tmp_path / name).write_text(f"import torch\nfrom federated import Client, Server\n\n{body}")
        return ["--method", tmp_path / name]

    for hook in ("receive", "receive_from"):
        server = f"class Each(Server):\n    def {hook}(self, *arguments):\n        super().{hook}(*arguments)\n\n"
        flags = method(f"{hook}.py", server + "class Own(Client):\n    server_class = Each\n")
        assert net.serve(QUICK, flags) == 2 and "Pass --plain" in capsys.readouterr().err
    counts = "    def __init__(self, *arguments):\n        super().__init__(*arguments)\n"
    counts += "        self.register_buffer('seen', torch.tensor(0))\n"
    counts += "    def uploads(self, key):\n        return key == 'seen' or super().uploads(key)\n"
    counts += "    def finish(self):\n        self.seen += 1\n        return {}\n"
    counting = method("counts.py", "class Own(Client):\n" + counts)
    assert net.run(counting, at_sites=counting) == 2 and "seen holds whole numbers" in str(net.errors)

    for folder in ("run", "a", "b"):
        shutil.rmtree(tmp_path / folder)
    net.plain, net.errors = True, {}
    assert net.run(flags, at_sites=[*flags, "--allow-plain"]) == 0 and net.matches(net.alone(flags))
    assert [line["upload"] for line in log_of(net, "a") if "upload" in line] == ["plain", "plain"]


def test_a_site_says_what_its_uploads_hold(net, capsys):
    assert net.run("--method", "fedstyle2", "--rounds", 0) == 0
    (line, _) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("joined")]
    assert all(words in line for words in ("trained weights", "BatchNorm statistics", "styles", "sketch", "masked"))
    assert "the values named" not in line


# A site's data changes


def erase(folder, person):
    for path in folder.rglob(f"{person:04}_*"):
        path.unlink()


def add(folder, *people):
    for person in people:
        for camera in (1, 2):
            picture(folder / f"bounding_box_train/{person:04}_c{camera}s1_000000_00.jpg", [person, camera])
    return folder


def test_changes_need_consent_and_people_who_remain_keep_their_rows(net, tmp_path, capsys):
    folder = add(market(tmp_path / "ward"), *range(20, 32))
    flags = [QUICK, "--method", "fedreid", "--clients", 3, "--validate", 0.25]
    net.join("a", data=folder)
    net.join("b", data=add(market(tmp_path / "street", 1), *range(20, 26)))
    assert net.serve(*flags, "--rounds", 1) == 0, net.errors

    def rows():
        (record,) = [json.loads(path.read_text()) for path in (tmp_path / "a").glob("data-*.json")]
        found = {}
        for client, people in record["people"].items():
            (state,) = [torch.load(path) for path in (tmp_path / "a/clients").glob(f"*-{client}-0.pt")]
            both = torch.cat([state["model.classifier.weight"], state["local.classifier.weight"]], 1)
            found |= {person: (client, row.tolist()) for person, row in zip(people, both, strict=True)}
        return found, record["held"]

    before, held = rows()
    gone = min(before, key=int)
    erase(folder, int(gone))
    add(folder, 4, 5)
    net.join("a", data=folder)
    assert net.serve(*flags) == 2
    refusal = str(net.errors.pop("a"))
    assert "4 images added" in refusal and f"lost labels: {gone}" in refusal and "--accept-changes" in refusal
    assert rows() == (before, held)

    net.join("a", "--accept-changes", data=folder)
    assert net.serve(*flags) == 0, net.errors
    after, still_held = rows()
    assert still_held == held and after.keys() == before.keys() - {gone} | {"4", "5"}
    assert all(after[person] == before[person] for person in before.keys() - {gone})
    (change,) = result(net.out)["sites"]["a"]["changes"]
    assert (change["round"], change["added"]) == (2, 4) and "a's data has changed" in capsys.readouterr().err
    assert any(line["values"].get("about/change/removed") == change["removed"] > 0 for line in log_of(net, "a"))

    net.join("a", data=shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy))
    assert net.serve(*flags, "--rounds", 3) == 0, net.errors


@pytest.mark.parametrize("accepts", [[], ["--accept-changes"]], ids=["stops", "accepts"])
def test_a_running_site_trains_no_removed_image(net, tmp_path, accepts):
    folder, turns = market(tmp_path / "ward"), []

    def watch(name, request, answer):
        if name == "a" and request["ask"] == "train":
            turns.append(len(net.sites["a"][0].half.sites[0]))
            erase(folder, 2)

    net.after = watch
    net.join("a", accepts, data=folder)
    net.join("b")
    assert net.serve(QUICK, "--method", "fedavg") == (0 if accepts else 2)
    assert turns == ([16, 12] if accepts else [16])


# Sites come and go


@pytest.mark.parametrize("live", [True, False], ids=["live", "between"])
def test_a_site_is_added_and_another_revoked(net, live, monkeypatch):
    flags, present = ["--method", "stablefdg", "--clients", 3, "--score-sources"], calls.Caller.present
    changes = {1: ["--add", "c"], 2: ["--revoke", "b"]}

    def change(done):
        args = words("kits", net.kits("ab"), changes.pop(done))
        kits_command(sites.make_parser(args).parse_args(args))
        if done == 1:
            net.join("c")

    def between_rounds(caller, least=1):
        if live and any(is_step(ask, "reveal", min(changes, default=9)) for _, ask in net.requests):
            change(min(changes))
        caller.follow_kit()
        if "c" in net.sites and "c" not in caller.names:
            caller.calls["c"].result(60)
        return present(caller, least)

    monkeypatch.setattr(calls.Caller, "present", between_rounds)
    assert net.run(*flags, "--rounds", 3 if live else 1) == 0, net.errors
    for done in list(changes):
        change(done)
        assert net.serve(QUICK, *flags, "--rounds", done + 1) == 0, net.errors
    assert net.rounds() == ["a#1a#2b#3", "a#1a#2b#3c", "a#1a#2c"]
    assert {name: of["rounds"] for name, of in result(net.out)["sites"].items()} == {
        "a": [1, 2, 3],
        "b": [1, 2],
        "c": [2, 3],
    }
    asked = [ask["ask"] for name, ask in net.requests if name == "b"]
    assert asked[-2:] == ["reveal" if live else "end", "revoked"] and "revoked" in str(net.errors["b"])
    assert same_state(weights(net.home / "c"), weights(net.out))


def test_a_site_that_was_added_is_not_waited_for_until_it_comes(net):
    assert net.run("--rounds", 1, "--method", "fedavg") == 0
    assert sites.status_of(words("kits", net.kits("ab"), "--add", "c")) == 0
    assert net.run("--method", "fedavg") == 0 and net.rounds() == ["ab", "ab"]


# What an operator sees


def test_an_outage_is_no_part_of_a_rounds_seconds(net, monkeypatch):
    """The clock moves only while b's packets are lost."""
    now, lost = [0.0], []

    def lose(name, request):
        if name == "b" and is_turn(request, 1) and len(lost) < 3:
            now[0] += 1000 * bool(lost)
            lost.append(name)
            raise ConnectionResetError

    net.before = lose
    monkeypatch.setattr(calls.time, "monotonic", lambda: now[0])
    assert net.run("--rounds", 1, "--method", "fedavg") == 0
    assert now == [2000] and json.loads((net.out / "metrics.jsonl").read_text())["seconds"] == 0


def test_a_waiting_site_says_so_again_and_again(net, monkeypatch, capsys):
    net.join("a")
    party, inbox = net.sites["a"]
    now = [0.0]

    def idle(seconds):
        now[0] += seconds
        party.dismissed = now[0] > 1300

    monkeypatch.setattr(inbox, "take", idle)
    monkeypatch.setattr(site.time, "monotonic", lambda: now[0])
    site.attend(party, inbox, lambda: now[0] < 650)
    said = capsys.readouterr().err
    assert (said.count("asks nothing"), said.count("waiting for the server")) == (2, 3)
