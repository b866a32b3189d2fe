"""The three things that `run.py` does: train, score a saved model, and check the data."""

import copy
import time
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from checkpoint import FORMAT_VERSION, RunFolder, load_file, save_json
from data import Loader, Site
from devices import fast_step, peak_memory_gb, uses_bf16
from domain import Domain
from errors import UserError, some
from federated import START, Client, Federation, Link, State, Turn, stream
from layouts import read_domain
from plan import Loaded, Plan, check_names, differences, load_data
from progress import Progress, say
from ranks import together
from reid_model import Extractor, Model, Spec, TrainedModel, load_model, save_model
from scoring import Target, describe
from settings import Settings
from weights import pretrained_extractor


def starting_extractor(method: type[Client], s: Settings) -> Extractor:
    spec = Spec(**{name: value for name, value in asdict(s).items() if hasattr(Spec, name)} | method.parts(s))
    stream(s.seed, 0, 1, START)
    return pretrained_extractor(spec, s.weights)


def new_client(
    method: type[Client], start: Extractor, classes: int, s: Settings, turn: Turn, device: torch.device
) -> Client:
    extractor = copy.deepcopy(start)
    extractor.bf16 = uses_bf16(s, device)
    return method(Model(extractor, classes, s.margin), s, turn).to(device)


def server_model(start: Extractor, classes: list[str], state: State) -> TrainedModel:
    model = TrainedModel(copy.deepcopy(start), classes)
    model.load_state_dict({key.removeprefix("model."): value for key, value in state.items()}, strict=False)
    return model


@dataclass
class Record:
    """What a checkpoint holds besides the weights."""

    settings: dict[str, Any]
    command: dict[str, Any]  # the preset and the flags as they were given, for a bare --resume
    checksums: dict[str, int]
    ranks: int
    metrics: list[dict[str, Any]] = field(default_factory=list)


def check_resumable(old: Mapping[str, Any], new: Record, out: Path) -> None:
    more_rounds = max(old["settings"]["rounds"], new.settings["rounds"])
    changes = differences(dict(old["settings"], rounds=more_rounds), new.settings)
    changes += [f"it had {old['ranks']} ranks and has {new.ranks}"] if old["ranks"] != new.ranks else []
    names = {f"source {i}": name for i, name in enumerate(new.settings["sources"], 1)}
    for part in sorted(old["checksums"].keys() | new.checksums.keys()) if not changes else ():
        if old["checksums"].get(part) != new.checksums.get(part):
            what = "starting weights have" if part == "weights" else f"data of {part} has"
            changes.append(f"the {what} changed" + (f" ({names[part]})" if part in names else ""))
    if changes:
        raise UserError(f"cannot resume {out}: {some(changes)}. Put that back, or start a new run in another --out.")


def resume(folder: RunFolder, record: Record, federation: Federation) -> None:
    """Go back to the last round that every rank saved."""
    link = federation.link
    with together(link):
        saved = folder.saved_rounds()
        if not saved and folder.holds_a_run():
            raise UserError(
                f"{folder.path} holds results but no {folder.checkpoint.name} to resume. Choose another --out."
            )
        for path in saved.values():
            check_resumable(load_file(path, "checkpoint"), record, folder.path)
    everyone = link.gather(list(saved))
    if common := set.intersection(*map(set, everyone)):
        folder.restore(saved[max(common)])
        content = load_file(folder.checkpoint, "checkpoint")
        federation.state, record.metrics = content["server"], content["metrics"]
        say(f"resuming after round {len(record.metrics)}")
    elif any(round > 0 for rounds in everyone for round in rounds):
        raise UserError(
            f"the ranks have no saved round in common: they have {everyone}. Restore the missing checkpoint."
        )
    else:
        say(f"{folder.path} has no checkpoint yet, so the run starts from its beginning")


def run_rounds(federation: Federation, folder: RunFolder, record: Record) -> None:
    s, link = federation.settings, federation.link

    def save() -> None:
        server = {key: value.cpu() for key, value in federation.state.items()}
        with together(link):
            folder.save(vars(record) | {"server": server}, pending=link.size > 1)
        if link.size > 1:
            folder.commit()
        if link.rank == 0:
            save_json(folder.path / "metrics.jsonl", record.metrics, lines=True)

    if link.rank == 0 and len(record.metrics) < s.rounds:
        for outdated in ("result.json", "model.pt"):  # of fewer rounds, they would pass for this run's
            (folder.path / outdated).unlink(missing_ok=True)
    save()
    steps = sum(site.steps for site in federation.sites.values()) * s.per_round / s.clients
    progress = Progress(len(record.metrics), s.rounds, steps)
    if link.rank == 0:
        federation.on_step = lambda site, losses: progress.step(site.name, losses)
    for round in range(len(record.metrics), s.rounds):
        started = time.monotonic()
        clients = federation.run_round(round)
        names = dict.fromkeys(name for losses in clients.values() for name in losses)
        means = {name: fmean(losses[name] for losses in clients.values() if name in losses) for name in names}
        record.metrics.append({"round": round + 1, **means, "clients": clients, "seconds": time.monotonic() - started})
        save()
        if link.rank == 0:
            progress.end_round(list(clients), means)


def train(
    plan: Plan, link: Link, device: torch.device, folder: RunFolder, command: dict[str, Any], resuming: bool
) -> None:
    started = time.monotonic()
    with together(link):
        start = starting_extractor(plan.method, plan.settings)
        data = load_and_show(plan, link, device)
    s, target, load_seconds = data.settings, data.target, time.monotonic() - started

    def client_at(site: Site, turn: Turn) -> Client:
        return new_client(plan.method, start, site.classes, s, turn, device)

    federation = Federation(s, data.sites, client_at, folder.shelf, link, fast_step)
    checksums = data.checksums
    if s.weights.lower() != "none":
        checksums["weights"] = sum(zlib.crc32(p.detach().contiguous().numpy().data) for p in start.stages.parameters())
    record = Record(asdict(plan.settings), command, checksums, link.size)
    extra: dict[str, Any] = {}
    if target and command["preset"] == "demo":
        extra["before"] = target.score(server_model(start, plan.classes, federation.state).to(device))
    if resuming:
        resume(folder, record, federation)
    if link.rank == 0:
        say(f"{s.method}: {s.backbone}, {s.size[0]}x{s.size[1]}, {s.rounds} rounds on {device}, in {folder.path}")
    if target and extra:
        report(f"before training, on {target.domain.name}", extra["before"], target.domain)
    run_rounds(federation, folder, record)

    sources = link.merge({i: domain.summary() for i, domain in plan.sources.items()})
    if target:
        model = server_model(start, plan.classes, federation.state)
        save_model(model, folder.path / "model.pt")
        score = target.score(model.to(device))
        extra |= {"train_seconds": sum(line["seconds"] for line in record.metrics), "load_seconds": load_seconds}
        extra |= {"device": str(device), "peak_memory_gb": peak_memory_gb(device), "command": command}
        save_result(folder.path, score | extra | {"settings": record.settings}, list(sources.values()), target.domain)
        report(f"{s.method} on {'held-out source ' if s.holdout else ''}{target.domain.name}", score, target.domain)
    link.gather(None)  # the other ranks stay until the result is written


def load_and_show(plan: Plan, link: Link, device: torch.device) -> Loaded:
    try:
        return load_data(plan, link, device)
    finally:
        for domain in plan.domains:
            say(f"{'scored on' if domain is plan.target else 'source'} {domain}")


def report(what: str, score: dict[str, Any], domain: Domain) -> None:
    print(f"{what} [{domain.layout}]: {describe(score)}", flush=True)


def save_result(out: Path, result: dict[str, Any], sources: list[dict[str, Any]], target: Domain) -> None:
    domains = [dict(source, role="source") for source in sources] + [dict(target.summary(), role="target")]
    save_json(out / "result.json", result | {"domains": domains, "version": FORMAT_VERSION})


def evaluate_saved(path: Path, s: Settings, place: str, device: torch.device, out: Path | None) -> None:
    """`place` is the target's name or folder."""
    model = load_model(path, device)
    domain = read_domain(place, Path(s.data_dir), model.spec.task, s.cuhk03)
    if domain.task != model.spec.task:
        raise UserError(
            f"{path} is a model for {model.spec.task}, but {place} is for {domain.task}. Choose another --target."
        )
    domain.name = s.target or place
    check_names(domain, s.skip_bad)
    target = Target(domain, Loader(s, model.spec.size), model.classes, s.any_camera)
    say(f"scored on {domain}")
    score = target.score(model)
    if out:
        settings = {"evaluate": str(path), "target": s.target, "any_camera": s.any_camera, **asdict(model.spec)}
        save_result(out, score | {"peak_memory_gb": peak_memory_gb(device), "settings": settings}, [], domain)
    report(f"{path} on {domain.name}", score, domain)


def check_data(plan: Plan) -> None:
    """Decode everything, print the counts and every problem, and then try the checks that a run would make."""
    s, problems = plan.settings, 0
    loader = Loader(Settings(cache_gb=0, skip_bad=True, workers=s.workers), s.size)
    for domain in plan.domains:
        for split in domain.splits:
            loader.load(domain, split)
        print(domain, *(f"  bad: {problem}" for problem in domain.misnamed + domain.unreadable), sep="\n", flush=True)
        problems += len(domain.misnamed + domain.unreadable)
    if problems and not s.skip_bad:
        raise UserError(
            f"{problems:,} bad images, listed above. Replace them, or pass --skip-bad to go on without them."
        )
    if plan.sources:
        load_data(plan, Link(), torch.device("cpu"))
    elif plan.target:
        Target(plan.target, loader, [sample.label for sample in plan.target.splits.get("test", ())], s.any_camera)
    print("the data is usable")
