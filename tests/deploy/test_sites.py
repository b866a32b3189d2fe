"""Training across sites, with the transport replaced by calls within this process. test_sites_live.py runs FLARE."""

# ruff: noqa: F811
import hashlib
import json
import shutil
from dataclasses import fields
from itertools import product

import helpers
import pytest
import torch
from helpers import ROOT, classes, main, market, metrics, picture, result, same_state, weights, words
from torch.utils._pytree import tree_leaves

pytest.importorskip("nvflare")
from sites_network import QUICK, absences, is_step, is_turn, kits, net  # noqa: F401

from deploy import calls, site, site_data, sites
from deploy.calls import Inbox, decode, encode
from deploy.kits import Kit
from fedstyle import figures
from fedstyle.errors import UserError
from fedstyle.settings import Settings

OWN_METHOD = f"{ROOT}/tests/own_method.py:Everything"
FEDAVGM = ROOT / "examples/fedavgm.py"


# The same training


@pytest.mark.parametrize(
    ("names", "flags", "at_sites"),
    [
        ("ab", ["--method", "dacs", "--target", "t", "--score-sources", "--eval-every", 1], []),
        ("abc", ["--method", "stablefdg", "--per-round", 2], []),
        ("ab", ["--method", "fedbn", "--target", "t", "--eval-every", 1], []),
        ("ab", ["--method", "feddg", "--with-test"], ["--allow-images", "--allow-test"]),
        ("ab", ["--method", "fedstyle2", "--validate", 0.5, "--keep-best"], []),
        ("ab", ["--method", OWN_METHOD, "--server-momentum", 0.5], ["--method", OWN_METHOD]),
        ("ab", ["--method", "transmatcher", "--matcher-width", 16, "--matcher-hidden", 16, "--score-sources"], []),
        ("pq", ["--method", "scaffold", "--target", "r", "--clients", 4, "--per-round", 3, "--validate", 0.3], []),
    ],
    ids=lambda value: str(value[1]).rpartition("/")[2] if isinstance(value, list) and len(value) > 2 else "",
)
def test_a_plain_run_across_sites_has_the_bits_of_one_process(net, names, flags, at_sites):
    net.names = names
    assert net.run(*flags, at_sites=at_sites) == 0, net.errors
    assert net.matches(net.alone(*flags))
    assert all(each.dismissed for each, _ in net.sites.values())


def test_the_servers_weights_reach_sites_that_have_no_such_file(net, tmp_path):
    from torchvision.models import resnet18

    torch.save(resnet18().state_dict(), tmp_path / "start.pth")
    flags = ["--method", "fedavg", "--rounds", 1, "--backbone", "resnet18", "--weights", tmp_path / "start.pth"]
    assert net.run(*flags) == 0
    assert net.matches(net.alone(*flags))
    assert not any("start.pth" in leaf for _, ask in net.requests for leaf in tree_leaves(ask) if type(leaf) is str)


def test_the_servers_folder_is_an_ordinary_runs(net, capsys):
    assert net.run("--rounds", 1, "--method", "fedavg") == 0
    assert "will not be scored" in capsys.readouterr().err
    assert figures.main([str(net.out)]) == 0
    assert [path.name for path in (net.out / "figures").iterdir()] == ["curves.png"]
    assert "at its site" in capsys.readouterr().err

    for name in net.names:
        net.join(name)
    assert net.serve("--resume", "--rounds", 2, "--target", "t") == 0
    assert net.matches(net.alone("--method", "fedavg", "--target", "t"))
    assert figures.main([str(net.out), "--only", "matches"]) == 0
    assert main("--evaluate", net.home / "a/model.pt", "--target", "t", "--data-dir", net.data) == 0
    assert f"mAP {result(net.out)['mAP']:.1f}" in capsys.readouterr().out.splitlines()[-1]

    for change, wanted in ((["--lr", 0.5], "--lr was"), (["--task", "classification"], "is for reid")):
        assert net.serve(QUICK, "--method", "fedavg", change) == 2
        assert wanted in capsys.readouterr().err
    assert "at their sites" in helpers.refused(capsys, "--out", net.out, "--resume")


def test_figures_of_a_run_in_one_process_with_no_target(net, capsys):
    out = net.alone("--method", "dacs+stablefdg", "--rounds", 1)
    assert figures.main([str(out), "--only", "stylised", "curves"]) == 0
    for name in ("matches", "attention"):
        assert figures.main([str(out), "--only", name]) == 2
        assert "has no target" in capsys.readouterr().err
    assert [domain.name for domain in figures.Run(out, None).sources] == ["a", "b"]


# A site stays in charge


def test_nothing_leaves_but_what_is_logged_and_no_path_or_person_is_in_it(net, tmp_path, capsys):
    secret = tmp_path / "Secret-ward"
    for seed, (person, shot) in enumerate(product(("Ada", "Bob", "Cyd", "Dee"), ("in_1", "in_2", "out_1", "out_2"))):
        picture(secret / f"{person}-Secret/secret{shot}.jpg", seed)
    net.plain = False
    net.join("a", "--name-pattern", "{identity}/{camera}_*", data=secret)
    net.join("b")
    assert "the classes" not in net.sites["a"][0].what_leaves()
    assert net.serve(QUICK, "--method", "dacs+stablefdg", "--validate", 0.5, "--score-sources") == 0, net.errors

    answers = [answer for name, answer in net.answers if name == "a"]
    log = [json.loads(line) for line in (tmp_path / "a/sent.jsonl").read_text().splitlines()]
    assert len(log) == len(answers) > 8
    for answer, body, line in zip(answers, net.bodies["a"], log, strict=True):
        assert b"secret" not in body.lower()
        assert {leaf for leaf in tree_leaves(answer) if isinstance(leaf, str)} <= {"reid"}
        tensors = [leaf for leaf in tree_leaves(answer) if isinstance(leaf, torch.Tensor)]
        assert [{"shape": [*each.shape], "bytes": each.nbytes} for each in tensors] == [*line["tensors"].values()]
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)
        assert all(name == "upload/masked" or name.endswith(".num_batches_tracked") for name in line["tensors"])
        assert line["sha256"] == hashlib.sha256(body).hexdigest()
        assert line.get("upload") == ("masked" if tensors else None)
        assert all(name.split("/")[1].startswith(("mu_", "sigma_")) for name in line.get("sealed", ()))
    assert not any(b"secret" in path.read_bytes().lower() for path in net.out.rglob("*") if path.is_file())


def test_folders_named_for_people_are_not_sent_as_classes_on_a_guess(net, tmp_path, capsys):
    def run(*flags):
        net.errors.clear()
        for seed, name in enumerate("ab"):
            people = [f"secret {person} {name}" for person in ("ada", "bob", "cyd")]
            net.join(name, data=classes(tmp_path / "people" / name, seed, people))
        return net.serve(QUICK, "--rounds", 0, *flags)

    assert run() == 2 and "--task reid if they are people" in capsys.readouterr().err
    assert run("--target", "r") == 2 and "--task reid if they are people" in str(net.errors)
    assert run("--target", "t") == 0 and result(net.out)["settings"]["task"] == "reid"
    assert not any(b"secret" in encode(answer) for _, answer in net.answers)


def test_a_failure_stays_at_its_site(net, monkeypatch, capsys):
    def fail(*arguments):
        raise RuntimeError("/home/secret/0001.jpg")

    monkeypatch.setattr(site.SiteHalf, "local_train", fail)
    assert net.run() == 2
    assert {"trouble": "stopped"} in [answer for _, answer in net.answers]
    assert not any(b"secret" in encode(answer) for _, answer in net.answers)
    assert "secret" not in capsys.readouterr().err


def test_a_message_that_is_a_view_takes_nothing_else_along(net):
    net.join("a")
    pixels = torch.rand(1000)
    sent = decode(net.sites["a"][0].leaving({}, {"first": pixels[:2]}))["first"]
    assert sent.untyped_storage().nbytes() == 8


def method_file(folder, body):
    path = folder / "method.py"
    path.write_text("from federated import Client\n\nclass Own(Client):\n" + body)
    return path


def test_a_site_refuses_what_its_operator_did_not_allow(net, tmp_path, capsys):
    def reason(*flags, at_sites=()):
        shutil.rmtree(net.out, ignore_errors=True)
        net.errors.clear()
        assert net.run(*flags, at_sites=at_sites) == 2
        assert not any("upload" in answer or "messages" in answer for _, answer in net.answers)
        return str(next(iter(net.errors.values())))

    assert "--allow-images" in reason("--method", "feddg")
    assert "runs no code from the server" in reason("--method", FEDAVGM)
    assert "runs no code from the server" in reason("--method", FEDAVGM, at_sites=["--method", OWN_METHOD])
    assert "this site has fedavg" in reason("--method", "dacs", at_sites=["--method", "fedavg"])
    assert "--task classification" in reason("--task", "classification")
    assert "--allow-test" in reason("--with-test")
    assert "--min-sites 1" in reason("--per-round", 1)
    net.lifted = []
    assert "--allow-plain" in reason()
    net.plain = False
    assert "--min-images 8" in reason()  # one step
    assert "--min-images 16" in reason("--iters", 100)  # all that it has
    line = json.loads((net.home / next(iter(net.errors)) / "sent.jsonl").read_text().splitlines()[-1])
    assert (line["settings"]["iters"], line["values"]) == (100, {"trouble": "stopped"})
    assert "--iters 100 " in capsys.readouterr().err
    net.lifted = ["--min-images", 1]
    images = method_file(tmp_path, "    def share(self, batches):\n        return {'x': next(batches)[0]}\n")
    assert "--allow-images" in reason("--method", images, at_sites=["--method", images])
    named = method_file(tmp_path, "    flags = {'table': dict(default=None, type=str)}\n")
    assert "--table 'passwd'" in reason("--method", named, "--table", "/etc/passwd", at_sites=["--method", named])
    shutil.rmtree(net.out)
    net.errors.clear()
    assert net.run("--method", named, "--table", "/x/t.csv", at_sites=["--method", named, "--table", "/y/t.csv"]) == 0
    assert net.sites["a"][0].half.settings.table == "/y/t.csv"


@pytest.mark.parametrize("part", ["method", "weights", "backbone", "run"])
def test_a_site_opens_no_file_that_a_request_names(net, tmp_path, part):
    trap = tmp_path / "trap.py"
    trap.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    def name_a_file(name, request):
        if request["ask"] == "start":
            {"weights": request["settings"], "backbone": request["spec"]}.get(part, request)[part] = str(trap)

    net.before = name_a_file
    assert net.run() == 2
    assert net.errors and not (tmp_path / "ran").exists()


def test_no_text_that_could_name_a_file_is_taken_from_the_server():
    free_text = {each.name for each in fields(Settings) if "str" in str(each.type) and "choices" not in each.metadata}
    assert free_text - calls.UNSHARED == {"backbone", "preset"}  # which are looked up in tables


def test_a_site_decodes_its_images_once(net, monkeypatch):
    loads, load = [], site_data.load_and_show
    monkeypatch.setattr(site_data, "load_and_show", lambda *arguments: loads.append(1) or load(*arguments))

    def stop_the_server(name, request, answer):
        if is_turn(request, 2):
            net.after = lambda *arguments: None
            raise UserError("stopped")

    net.after = stop_the_server
    assert net.run() == 2
    assert net.serve(QUICK) == 0
    assert len(loads) == 2


BAD = {
    "other names": lambda upload, key: upload.pop(key),
    "other names ": lambda upload, key: upload.update(extra=torch.zeros(1)),
    "shape or type": lambda upload, key: upload.update({key: upload[key][1:]}),
    "shape or type ": lambda upload, key: upload.update({key: upload[key].double()}),
    "not finite": lambda upload, key: upload[key][0].fill_(torch.nan),
    "not finite ": lambda upload, key: upload[key][0].fill_(torch.inf),
    "other than tensors": lambda upload, key: upload.update({key: 1.0}),
}


def test_a_bad_upload_is_left_out_and_its_site_is_named(net, capsys):
    def spoil(name, request, answer):
        if name == "b" and request["ask"] == "upload":
            upload = answer["upload"]
            [*BAD.values()][request["round"]](upload, next(iter(upload)))

    net.after = spoil
    assert net.run("--method", "fedavg", "--rounds", len(BAD), at_sites=["--min-sites", 1]) == 0
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning: b is left out")]
    for why, warning, line in zip(BAD, warnings, metrics(net.out), strict=True):
        assert why.strip() in warning and why.strip() in line["left_out"]["b"] and list(line["clients"]) == ["a"]
    last = [answer["upload"] for name, answer in net.answers if name == "a" and "upload" in answer][-1]
    assert same_state(weights(net.out), {key.removeprefix("model."): value for key, value in last.items()})


def test_a_round_with_no_sound_upload_ends_the_run(net, capsys):
    assert net.run("--lr", 1e30, "--method", "fedavg", "--iters", 4) == 2
    assert "a: its training diverged; b: its training diverged" in capsys.readouterr().err


# Faults


@pytest.mark.parametrize("flags", [["--method", "dacs+stablefdg"], ["--method", FEDAVGM]], ids=["private", "server"])
def test_a_restart_after_any_request_changes_no_bit(net, flags):
    """Each request is answered three times: its site then dies, the server then dies, and at last it counts."""
    at_sites, seen = flags if flags[1] == FEDAVGM else [], []

    def fail(name, request, answer):
        step = (request["ask"], request.get("round"))
        if name == "b" and step[0] in ("share", "upload", "finish"):
            seen.append(step)
            if seen.count(step) == 1:
                net.join(name, *at_sites)
                raise ConnectionResetError
            if seen.count(step) == 2:
                raise UserError("stopped")

    def send(name, packet, send=net.send):
        try:
            return send(name, packet)
        except ConnectionResetError:
            return None

    net.after, net.send = fail, send
    status = net.run(*flags, at_sites=at_sites)
    for _ in range(8):
        status = status and net.serve(QUICK, *flags)
    assert status == 0 and not net.errors and len(seen) >= 9
    assert net.matches(net.alone(*flags))


def test_a_server_that_lost_its_newest_round_finds_the_sites_ready_to_repeat_it(net, tmp_path):
    assert net.run("--rounds", 1) == 0
    shutil.copytree(net.out, tmp_path / "after1")

    def stop(name, request, answer):
        if is_turn(request, 3) and sum(is_turn(ask, 3) for _, ask in net.requests) == 2:
            raise UserError("stopped")

    net.after = stop
    assert net.run("--rounds", 3) == 2
    shutil.rmtree(net.out)
    shutil.copytree(tmp_path / "after1", net.out)
    net.after = lambda *arguments: None
    assert net.run("--rounds", 3) == 0
    assert net.matches(net.alone("--rounds", 3))
    assert len(list((tmp_path / "a/clients").iterdir())) == 3


def test_a_site_refuses_to_go_on_with_other_data_or_without_its_states(net, tmp_path):
    assert net.run("--rounds", 1) == 0
    net.join("a", data=market(tmp_path / "other", seed=9))
    assert net.serve(QUICK) == 2
    assert "--accept-changes" in str(net.errors.pop("a"))

    shutil.rmtree(tmp_path / "a")
    assert net.run() == 2
    assert "lacks what this site kept from round 1" in str(net.errors.pop("a"))

    shutil.rmtree(net.out)
    assert net.run() == 2
    assert "another run" in str(net.errors["b"])


def test_by_default_the_server_waits_and_says_for_whom(net, capsys):
    def come_late(name, packet, send=net.send):
        if name == "b" and "b" not in net.sites and "waiting for b" in capsys.readouterr().err:
            net.join("b")
        return send(name, packet)

    net.send = come_late
    net.join("a")
    assert net.serve(QUICK, "--rounds", 1) == 0
    assert list(metrics(net.out)[0]["clients"]) == ["a", "b"]


@pytest.mark.parametrize("method", ["stablefdg", "scaffold"])
def test_under_min_sites_rounds_go_on_and_a_site_returns_with_its_state(net, absences, method, monkeypatch):
    net.names, present = "abc", calls.Caller.present

    def leave(name, request):
        if name == "c" and is_turn(request, 2):
            del net.sites["c"]

    def come_back(caller, least=1):
        if "c" not in net.sites and any(is_turn(request, 3) for _, request in net.requests):
            net.join("c")
            caller.calls["c"].result(60)
        return present(caller, least)

    net.before = leave
    monkeypatch.setattr(calls.Caller, "present", come_back)
    assert net.run("--method", method, "--rounds", 4, "--min-sites", 2) == 0
    assert ["".join(line["clients"]) for line in metrics(net.out)] == ["abc", "ab", "ab", "abc"]
    assert [line.get("left_out") for line in metrics(net.out)] == [None, {"c": "absent"}, {"c": "absent"}, None]
    assert [ask["clients"] for name, ask in net.requests if name == "c" and is_step(ask, "open", 4)][-1] == {2: [0]}
    fractions = [ask["fraction"] for name, ask in net.requests if name == "a" and is_step(ask, "open", 2)]
    assert fractions == [1, 2 / 3]


def test_under_min_sites_a_run_begins_without_a_site_which_gets_the_model_later(net, absences, capsys):
    flags = [QUICK, "--method", "fedbn", "--min-sites", 1, "--score-sources"]
    net.join("b", "--min-sites", 1)
    assert net.serve(*flags) == 0
    assert list(result(net.out)["source_scores"]) == ["b"] and "has not reached a" in capsys.readouterr().err
    net.sites.clear()
    net.join("a")
    assert net.serve(*flags) == 0
    assert same_state(weights(net.home / "a"), weights(net.out))


def test_an_inbox_ignores_a_request_that_a_newer_one_overtook(monkeypatch):
    monkeypatch.setattr(calls, "HOLD", 0)
    inbox = Inbox()
    for session, count, known in ((7, 2, True), (7, 1, False), (3, 1, True)):
        packet = {"session": session, "count": count, "request": encode({"count": count})}
        assert inbox.handle(packet) == {"known": known}
        assert inbox.take(0) == (((session, count), {"count": count}) if known else None)


def test_a_site_with_the_final_model_does_not_wait_for_a_server_that_is_gone(net, monkeypatch, capsys):
    assert net.run("--rounds", 0) == 0
    monkeypatch.setattr(Kit, "reaches_server", lambda kit: False)
    assert sites.status_of(words("join", net.kits("ab") / "a", "--data", net.data / "a", "--out", net.home / "a")) == 0
    assert "has ended" in capsys.readouterr().err

    net.join("b")
    ended, inbox = net.sites["b"]
    monkeypatch.setattr(inbox, "take", lambda timeout: None)
    monkeypatch.setattr(site, "GRACE", 0)
    site.attend(ended, inbox, lambda: False)
    assert not ended.dismissed


# Flags


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["--method", "joint"], "one site"),
        (["--partition", "multi"], "mix the sites' images"),
        (["--min-sites", 3], "more than the 2 sites"),
        (["--timeout", 60], "needs --min-sites"),
        (["--min-sites", 1, "--validate", 0.2, "--keep-best"], "none may be absent"),
        (["--target", "a"], "also a source"),
        (["--target", "nowhere"], "nowhere"),
    ],
)
def test_the_server_refuses_a_mistake_before_any_site_joins(net, capsys, flags, wanted):
    assert net.serve(QUICK, *flags) == 2
    assert wanted in capsys.readouterr().err
