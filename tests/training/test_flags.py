"""The help, the notes on flags that can do nothing, and a method's own flags and defaults."""

import itertools
import re
from dataclasses import fields

import pytest
import torch
from helpers import batch, client_of, main, metrics, refused, result, same_state
from torch import nn

import run
from federated import Client
from fedstyle.errors import UserError
from fedstyle.methods.baselines import SCAFFOLD, FedProx
from fedstyle.methods.defaults import resolve
from fedstyle.methods.recipe import FedStyle2
from fedstyle.methods.registry import METHODS
from fedstyle.settings import GROUP_OF, Settings, as_flag


def help_text(capsys, *flags):
    assert main(*flags) == 0
    return capsys.readouterr().out


def test_the_short_help_fits_a_screen_and_the_long_one_has_every_flag(capsys):
    lines = help_text(capsys, "-h").splitlines()
    assert len(lines) < 24 and max(map(len, lines[1:])) <= 80
    shown = set(re.findall(r"--[\w-]+", help_text(capsys, "--help")))
    assert {as_flag(name) for name in GROUP_OF} - shown == {"--preset"}


@pytest.mark.parametrize(
    ("flags", "defaults"),
    [
        ("", {"rounds": "40; for classification 50", "optimizer": "sgd", "lr": "0.001"}),
        ("--help --task reid --method fedstyle2", {"rounds": "360", "optimizer": "adamw", "lr": "0.0007"}),
        ("--task reid --medium --method fedstyle2 --rounds 3", {"rounds": "180", "size": "96 48", "whiten": "on"}),
        ("--task classification --small", {"rounds": "100", "backbone": "tiny", "weights": "none"}),
    ],
)
def test_the_help_shows_the_defaults_of_the_method_and_preset(flags, defaults, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    text = help_text(capsys, flags.split(), "--help")
    for name, default in defaults.items():
        assert re.search(rf"\n  {as_flag(name)}[ ,].*?\(default: (.*?)\)\n", text, re.DOTALL)[1] == default


CHANGES = dict(  # for each flag that may decide a model or its scores, a value that is not the default
    cuhk03="labeled", any_camera=True, backbone="convnet", size=(16, 20), rounds=3, iters=1, batch_size=12, instances=2,
    lr=0.01, milestones=[1], momentum=0.5, weight_decay=0.1, clip=0.01, margin=9.0, seed=2, clients=3, per_round=1,
    partition="multi", dirichlet=9.0, flip=1.0, pad=3, pad_edge=True, translate=1.0, erase=1.0, jitter=0.5,
    lambda_div=9.0, lambda_au=1.0, random_style=True, distance="kl", stm_level="channel", au_terms="first", shift=False,
    explore=False, attention=False, alpha=1.0, oversample=2, style_stages=[1], prox_mu=9.0, moon_mu=9.0,
    input_norm=True, stripes=2, cosine=True, flip_test=True, last_stage=3, optimizer="adamw", schedule="cosine",
    warmup=1, label_smoothing=0.5, weighting="equal", dirichlet_cap=True, centre_crop=True, eval_every=1,
    camera_norm=True, gem=3.0, freeze=1, instance_norm=True, neck=False, whiten=True,
    validate=0.5, keep_best=True, deterministic=True, rank_timeout=9.0, with_test=True, splits=3,
    rerank=True, shortlist=2, matcher_width=8, matcher_layers=2, matcher_hidden=8, distort=False,
    centre_stripes=True, contrastive=True,
)  # fmt: skip
# These say what a run is made of, where it goes, or how fast; other tests show each at work.
ELSEWHERE = {"sources", "target", "preset", "holdout", "data_dir", "task", "skip_bad", "method", "weights", "out"}
ELSEWHERE |= {"epochs", "score_sources", "device", "precision", "compile", "threads", "workers", "cache_gb"}
ELSEWHERE |= {"name_pattern", "pixel_scaling"}


def test_every_flag_is_tried():
    assert CHANGES.keys() | ELSEWHERE == {setting.name for setting in fields(Settings)}


@pytest.fixture
def outcome(data, tmp_path, capsys):
    """Of a run: its notes, and all that it computed."""
    numbers = itertools.count()

    def outcome(**flags):
        quick = dict(small=True, size=(16, 16), batch_size=8, rounds=2, iters=2, device="cpu", data_dir=data)
        found = run.train(**quick | dict(sources=["a", "b"], target="t") | flags, out=tmp_path / str(next(numbers)))
        noted = re.findall(r"note: --([\w-]+) has no effect", capsys.readouterr().err)
        features = found.model(batch(size=found.model.spec.size)[0]).tolist()
        curve = [(line["loss"], line.get("stm_moved"), line.get("scores") or None) for line in metrics(found.out)]
        return {name.replace("-", "_") for name in noted}, (features, found.scores, curve)

    return outcome


def test_in_a_dacs_run_a_flag_changes_something_or_gets_a_note_or_is_refused(outcome):
    base = dict(batch_size=4, instances=2, last_stage=2, clients=3, milestones=[9])  # three clients differ in size
    changes = CHANGES | dict(batch_size=6, instances=3, iters=1, clients=2, centre_crop=True, milestones=[1])
    plain, silent, idle = outcome(**base)[1], set(), {}
    for name, value in changes.items():
        try:
            noted, found = outcome(**base | {name: value})
        except UserError:
            continue
        noted -= {"milestones"} if name == "schedule" else set()
        assert noted <= {name} and (found == plain or not noted), name
        idle |= {name: value} if noted else {}
        silent |= {name} if found == plain and not noted else set()
    assert not silent and {"alpha", "style_stages", "prox_mu", "dirichlet", "rank_timeout"} < idle.keys()


CLASSES = dict(sources=["p", "q"], target="r")


@pytest.mark.parametrize(
    ("run_flags", "idle"),
    [
        (dict(method="fedpav"), "lambda_div lambda_au distance stm_level au_terms style_stages moon_mu"),
        (dict(method="fedstyle2"), "milestones momentum"),
        (dict(method="mixstyle", pad=0), "pad_edge alpha shift"),
        (dict(method="fedpav", contrastive=True), "margin label_smoothing"),
        (dict(method="fedpav", **CLASSES), "contrastive"),
        (dict(method="stablefdg", explore=False, **CLASSES), "instances margin cosine neck any_camera cuhk03 alpha"),
        (dict(method="stablefdg", explore=False, per_round=1), "oversample style_stages shift"),
        (dict(method="transmatcher"), "margin gem whiten flip_test neck cosine lambda_au contrastive"),
        (dict(random_style=True), "au_terms"),
        (dict(rounds=0), "lr momentum weight_decay clip flip pad erase jitter translate eval_every"),
        (dict(target=None), "eval_every camera_norm"),
    ],
)
def test_each_note_is_true(run_flags, idle, outcome):
    (none, plain), (noted, found) = outcome(**run_flags), outcome(**run_flags | {n: CHANGES[n] for n in idle.split()})
    assert none <= {"iters"} and noted == set(idle.split()) and found == plain


@pytest.mark.parametrize("method", ["mixstyle", "dsu", "stablefdg", "dacs+stablefdg", "stablefdg-authors"])
@pytest.mark.parametrize("flags", ["--last-stage 3 --style-stages 3", "--last-stage 2 --style-stages 2 3"])
def test_a_style_method_with_no_stage_to_work_after_is_refused(method, flags, reid, out, capsys):
    assert "names none before" in refused(capsys, reid, "--method", method, flags.split(), "--out", out)


def flat(cls, extractor, settings):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 6))


@pytest.mark.parametrize(("base", "cause"), [("mixstyle", "only one"), ("snr", "only one"), ("fedbn", "BatchNorm")])
def test_a_method_that_an_own_network_idles_is_refused(base, cause, outcome):
    with pytest.raises(UserError, match=cause):
        outcome(method=type("Flat", (METHODS[base],), {"network": classmethod(flat)}))


def test_feddg_needs_a_second_participant(reid, out, capsys):
    assert "another participant" in refused(capsys, reid, "--method", "feddg", "--per-round", 1, "--out", out)


def test_an_own_network_is_named_as_such(outcome, tmp_path):
    outcome(method=type("Flat", (Client,), {"network": classmethod(flat)}), rounds=0), outcome(rounds=0)
    assert [result(tmp_path / name)["backbone"] for name in "01"] == ["the method's own Sequential", "tiny"]


@pytest.mark.parametrize("method", ["fedstyle", "fedstyle2"])
def test_a_methods_defaults_follow_the_flags_that_it_does_not_set(method):
    plain, given = (
        resolve({"sources": ["a"]} | flags, "small", method=METHODS[method])
        for flags in ({}, {"flip": 0.0, "rounds": 7, "iters": 1})
    )
    assert plain.flip_test and not given.flip_test and given.rounds == 7


@pytest.mark.parametrize(("base", "name"), [(Client, "warmup"), (Client, "validate"), (FedStyle2, "gem")])
def test_a_built_in_flag_cannot_be_taken_over(base, name, outcome):
    with pytest.raises(UserError, match="cannot declare"):
        outcome(method=type("Mine", (base,), {"flags": {name: dict(default=2)}}))


@pytest.mark.parametrize("method", [FedProx, SCAFFOLD])
def test_a_weight_with_no_gradient_is_left_alone(method):
    def with_spare(cls, extractor, settings):
        extractor.register_parameter("spare", nn.Parameter(torch.ones(1)))
        return extractor

    plain, spared = client_of(method), client_of(type("Spare", (method,), {"network": classmethod(with_spare)}))
    for client in (plain, spared) * 2:
        client.step(*batch())
    state = spared.model.state_dict()
    assert state.pop("extractor.spare") == 1 and same_state(state, plain.model)


@pytest.mark.parametrize("weighting", ["images", "equal", "identities"])
def test_scaffolds_variate_stays_the_weighted_mean_of_the_clients(weighting, reid, out):
    flags = "--method scaffold --clients 3 --per-round 1 --rounds 4 --batch-size 4 --instances 2 --weighting"
    assert main(reid, flags.split(), weighting, "--out", out) == 0
    saved = torch.load(out / "checkpoint.pt")
    shares = torch.tensor({"images": [8.0, 8, 16], "equal": [1.0, 1, 1], "identities": [2**0.5, 2**0.5, 2]}[weighting])
    mean = sum(shares[i] / shares.sum() * torch.load(out / file)["c_i.0"] for i, file in saved["clients"].items())
    torch.testing.assert_close(saved["server"]["c.0"], mean)


COUNTS = [f.name for f in fields(Settings) if getattr(f.metadata.get("type"), "__name__", "") == "int"]


@pytest.mark.parametrize("name", COUNTS)
def test_every_count_has_an_upper_limit(name, capsys):
    for huge in (10**10, 10**400):
        message = refused(capsys, as_flag(name), *[huge] * (2 if name == "size" else 1))
        assert "at most" in message or "choose from" in message


@pytest.mark.parametrize(
    ("preset", "backbone", "expected"),
    [("small", "resnet18", "imagenet"), (None, "tiny", "none"), ("small", "timm:resnet18", "timm")],
)
def test_default_weights_follow_the_backbone_that_a_method_chooses(preset, backbone, expected):
    if backbone.startswith("timm"):
        pytest.importorskip("timm")
    method = type("Choosy", (Client,), {"defaults": classmethod(lambda cls, s: {"backbone": backbone})})
    assert resolve({"sources": ["a"]}, preset, method=method).weights == expected


@pytest.mark.parametrize(
    ("method", "preset", "given", "rounds", "milestones", "warmup"),
    [
        ("dacs", None, {}, 40, (20, 30), 0),
        ("dacs-authors", None, {}, 41, (20, 30), 0),
        ("transmatcher", None, {}, 15, (10,), 0),
        ("transmatcher", "small", {"rounds": 60}, 60, (39,), 0),
        ("dacs", "medium", {"rounds": 200}, 200, (100, 150), 0),
        ("dacs", "medium", {"rounds": 200, "milestones": [7], "warmup": 2}, 200, (7,), 2),
        ("fedstyle", None, {"rounds": 40}, 40, (20, 30, 36), 0),
        ("fedstyle2", None, {}, 360, (20, 30), 5),
        ("fedstyle2", None, {"rounds": 3}, 3, (1, 1), 0),
        ("fedstyle2", "medium", {"iters": 15}, 60, (3, 5), 2),
        ("fedstyle2", "medium", {"epochs": 1}, 60, (3, 5), 2),
        ("fedstyle2", "medium", {"iters": 1}, 180, (10, 15), 5),
    ],
)
def test_the_schedule_follows_the_rounds_and_they_the_turn(method, preset, given, rounds, milestones, warmup):
    s = resolve({"sources": ["a"]} | given, preset, method=METHODS[method])
    assert (s.rounds, s.milestones, s.warmup) == (rounds, milestones, warmup)


def test_a_schedule_that_a_method_draws_from_the_given_rounds_is_not_stretched_again():
    method = type("Halfway", (Client,), {"defaults": classmethod(lambda cls, s: {"milestones": (s.rounds // 2,)})})
    assert resolve({"sources": ["a"], "rounds": 100}, method=method).milestones == (50,)
