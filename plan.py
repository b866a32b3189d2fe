"""From flags to a checked plan: the method, the settings, the domains, and this process's clients."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from backbones import backbone_of
from baselines import SCAFFOLD, FedTM, MixStyle
from checkpoint import RunFolder, _saved_flags
from data import Loader, Site, partition, sources_of_clients, table_of
from domain import Domain, Sample, _random_halves, _train_on_test, natural
from errors import UserError, some
from federated import Client, Link
from files import plain
from layouts import _pattern_of, read_domains
from methods import METHODS, find_method, method_checksum, name_of, own_flags
from progress import say
from ranks import check_agreement, ranks_of_clients, sources_of_rank, together
from ranks import check_distinct_across_ranks as check_distinct_across_ranks
from scoring import Target, own_test_split, split_for_validation
from settings import FREE, GROUP_OF, Settings, _for_method, _set_apart, as_flag, resolve
from settings import differences as differences
from synthetic import DOMAINS

DIGIT_DOMAINS = {"mnist", "mnistm", "svhn", "syn"}
PLAIN = (bool, int, float, str, type(None))


@dataclass
class Plan:
    method: type[Client]
    settings: Settings
    sources: dict[int, Domain]  # those that this process opens
    target: Domain | None  # on rank 0
    classes: list[str]  # none for re-ID
    more_targets: list[Domain] = field(default_factory=list)
    checksum: int | None = None  # of a user's method

    @property
    def targets(self) -> list[Domain]:
        return [self.target, *self.more_targets] if self.target else []

    @property
    def domains(self) -> list[Domain]:
        return [*self.sources.values(), *self.targets]


def _completed_flags(args: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    """The flags, with those that a bare --resume or --demo leaves out."""
    if args.resume and "out" in given and (RunFolder(given["out"]).path / "sites.json").exists():
        raise UserError(f"the clients of {given['out']} are at their sites. Resume it with deploy.sites serve.")
    if args.resume and "out" in given and "sources" not in given and args.preset != "demo":
        preset, saved = _saved_flags(RunFolder(given["out"], int(os.environ.get("RANK", "0"))))
        if "target" in given:
            saved.pop("more_targets", None)
        args.preset, given = args.preset or preset, saved | given
    if args.preset == "demo":
        targets = [given.get("target", list(DOMAINS)[-1]), *given.get("more_targets", ())]
        sources = {} if args.evaluate else {"sources": [name for name in DOMAINS if name not in targets]}
        given = ({} if "holdout" in given else {"target": targets[0]}) | sources | given
    if (args.check or args.evaluate) and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("--check and --evaluate are one-process jobs. Run them without torchrun.")
    if args.evaluate:
        allowed = FREE - {"sources", "eval_every", "score_sources"} | {"cuhk03", "any_camera", "task", "method"}
        own = own_flags(find_method(given.get("method", Settings.method)))
        if unused := [as_flag(name) for name in given if name not in allowed or name in own]:
            raise UserError(f"--evaluate takes its settings from the model. Drop {', '.join(unused)}.")
        precision = [] if given.get("precision") == "fp32" else ["precision"]  # which turns TF32 off
        _note_idle(given, dict.fromkeys([*precision, "compile", "rank_timeout", "task"], "with --evaluate"))
    needed = ["target"] if args.evaluate else ["sources", "target", "holdout"] if args.check else ["sources"]
    if not any(given.get(name) for name in needed):
        wanted = "--target" if args.evaluate else "--sources and --target"
        raise UserError(f"give {wanted}, as in --help. To try fedstyle with no data, pass --demo.")
    return given


def source_names(given: Mapping[str, Any], method: type[Client]) -> list[str]:
    names = list(given.get("sources", ()))
    if len(set(names)) < len(names):
        raise UserError(f"--sources names a domain twice: {' '.join(names)}. To split a source, use --clients.")
    for target in (given.get("target"), *given.get("more_targets", ())):
        if target in names:
            raise UserError(f"the target {target} is also a source. It must be unseen: drop it from --sources.")
    if holdout := given.get("holdout"):
        if holdout not in names or len(names) < 2:
            raise UserError(f"--holdout {holdout} must be one of two or more --sources")
        names.remove(holdout)
    return names[:1] if method.first_source_only else names


def check_distinct(sources: list[Domain], target: Domain | None) -> None:
    """By files, not by names, so that M and data/market1501 are found to be the same."""
    owners: dict[Any, Domain] = {}
    for domain in [*sources, *([target] if target else [])]:
        used = [split for split in domain.splits if (split != "train") == (domain is target)]
        paths = [str(domain.root), *(sample.path for split in used for sample in domain.splits[split])]
        folders = {folder: os.path.realpath(folder) for folder in {os.path.dirname(path) for path in paths}}
        for path in paths:
            folder, name = os.path.split(path)
            real = (
                os.path.realpath(path)
                if os.path.islink(path) or path is paths[0]
                else os.path.join(folders[folder], name)
            )
            if (other := owners.setdefault(real, domain)) is not domain:
                problem = (
                    f"the target {domain.name} is also a source"
                    if domain is target
                    else f"{domain.name} is a source twice"
                )
                raise UserError(f"{problem}: it shares {real} with {other.name}. Drop one of them.")


def check_names(domain: Domain, skip_bad: bool) -> None:
    if domain.misnamed and not skip_bad:
        raise UserError(
            f"{domain.name} has {len(domain.misnamed):,} images with no label: {some(domain.misnamed, 3)}. "
            "Rename or move them, give a --name-pattern that fits them, or pass --skip-bad to go on without them. "
            "--check lists them all."
        )


def match_classes(sources: list[Domain], target: Domain | None, link: Link) -> list[str]:
    """The union of the sources' classes. A domain that lacks some of them gets a note."""
    own = [(domain, {sample.label for sample in domain.splits["train"]}) for domain in sources]
    classes = sorted(
        {name for part in link.gather([n for _, names in own for n in names]) for name in part},
        key=lambda n: (natural(n), n),
    )
    own += [(target, {sample.label for sample in target.splits["test"]})] if target else []
    for domain, names in own:
        if missing := [name for name in classes if name not in names]:
            domain.notes.append(f"class mismatch: it has no {some(missing)}, which a source has")
    return classes


def check_method_fits(method: type[Client], s: Settings) -> None:
    if method.convolutional_only and not backbone_of(s.backbone).convolutional:
        raise UserError(
            f"--method {s.method} needs a convolutional backbone, not {s.backbone}. Use --backbone resnet50, or "
            "another method."
        )
    own_network = method.network.__func__ is not Client.network.__func__  # type: ignore[attr-defined]
    if s.stripes > 1 and not own_network and s.stripes > s.map_rows:  # the Extractor checks an own network
        raise UserError(f"--stripes {s.stripes}: {s.backbone}'s last feature map has {s.map_rows} rows at this --size")


def _idle_flags(method: type[Client], s: Settings, domains: list[Domain], ranks: int) -> dict[str, str]:
    """The flags that can have no effect in this run, each with the circumstance that idles it."""

    def of_groups(*groups: str) -> str:
        return " ".join(name for name, group in GROUP_OF.items() if group in groups)

    its_flags = {name for base in method.__mro__ for name in vars(base).get("flags", {})}
    others = {name for known in METHODS.values() for name in known.flags} - its_flags
    alone = s.per_round == 1 or not method.federated
    has_cuhk03 = any(domain.layout.startswith("CUHK03") for domain in domains)
    halved = any(_random_halves(domain, 1) for domain in domains if domain.name not in s.sources)
    pad = round(10 * s.size[0] / 256) if s.pad is None else s.pad
    parts = method.parts(_for_method(s))
    contrasts = s.contrastive and s.task == "reid" and not s.prototypes and "matcher" not in parts
    of_steps = "lr iters epochs optimizer schedule milestones warmup momentum weight_decay clip margin label_smoothing"
    rules = [  # (whether it holds, in words, the flags)
        (True, f"on --method {s.method}", " ".join([*others, *parts])),
        ("matcher" in parts, f"on --method {s.method}", "margin contrastive"),
        ("matcher" not in parts, f"on --method {s.method}", "shortlist"),
        (method is METHODS["transmatcher"], f"on --method {s.method}", "label_smoothing"),
        (s.rounds == 0, "with --rounds 0", f"{of_groups('augmentation')} {of_steps} contrastive keep_best"),
        (s.task != "reid", "in classification", "instances margin contrastive cosine neck any_camera"),
        (not has_cuhk03 and ranks == 1, "without a copy of CUHK03 that names its protocol", "cuhk03"),
        (bool(s.holdout), "with --holdout, which never opens it", "target"),
        (backbone_of(s.backbone).family == "vit", f"on {s.backbone}'s class token", "gem"),
        (s.optimizer == "adamw", "with --optimizer adamw", "momentum"),
        (s.iters == 1 and method.federated and not issubclass(method, FedTM), "in turns of one step", "momentum"),
        (s.schedule == "cosine", "with --schedule cosine", "milestones"),
        (s.prototypes, "with --prototypes", "margin contrastive"),
        (contrasts, "with --contrastive", "margin label_smoothing"),
        (s.partition == "single", "with --partition single", "dirichlet dirichlet_cap"),
        (alone and not issubclass(method, SCAFFOLD), "with one client a round", "weighting shift"),
        (s.stripes == 1, "with one stripe", "centre_stripes"),
        (pad == 0, "with --pad 0", "pad_edge"),
        (not s.lambda_div, "with --lambda-div 0", "distance"),
        (not s.lambda_au, "with --lambda-au 0", "au_terms"),
        (not s.explore and not issubclass(method, MixStyle), "with --no-explore", "alpha oversample style_stages"),
        (s.oversample == 0, "with --oversample 0", "alpha"),
        (s.eval_every > s.rounds, f"in {s.rounds} rounds", "eval_every"),
        (not (s.scored_on or s.score_sources or s.validate), "in a run that is not scored", "eval_every"),
        (
            not (s.scored_on or s.score_sources),
            "in a run that is not scored",
            "camera_norm rerank shortlist any_camera",
        ),
        (not halved, "without a re-ID target that lacks a split of its own", "splits"),
        (ranks == 1, "without torchrun", "rank_timeout"),
        (s.device == "cpu" or not torch.cuda.is_available(), "off CUDA", "deterministic"),
    ]
    return {name: words for holds, words, names in reversed(rules) if holds for name in names.split()}


def _note_idle(given: Mapping[str, Any], idle: Mapping[str, str], caveat: str = "") -> None:
    for name in given:
        if name in idle:
            say(f"note: {as_flag(name)} has no effect {idle[name]}{caveat}")


def _note_idle_patterns(patterns: Sequence[str], names: Sequence[str]) -> None:
    """Only a note, since a sweep gives the same patterns to runs on different domains."""
    for pattern in patterns:
        if not any(_pattern_of(name, [pattern]) for name in names):
            say(
                f"note: --name-pattern {pattern} has no effect, since the domains here are {some(dict.fromkeys(names))}"
            )


def check_storable(s: Settings) -> None:
    """A method's own flag that result.json can't hold would otherwise end the run after its last round."""
    for name, value in vars(s).items():
        items = value if isinstance(value, tuple) else [value]
        if name not in GROUP_OF and not all(type(item) in PLAIN for item in items):
            raise UserError(
                f"{as_flag(name)} is {value!r}, which cannot be saved with the run. Make the flag a number, text, a "
                "switch or a list of those, and convert it where it is used."
            )


def _are_digits(domains: list[Domain]) -> bool:
    return all(plain(domain.root.name) in DIGIT_DOMAINS for domain in domains)


def _checked_settings(given: dict[str, Any], preset: str | None, method: type[Client], digits: bool) -> Settings:
    s = resolve(given, preset, digits, method.defaults, own_flags(method))
    check_method_fits(method, s)
    check_storable(s)
    return s


def _note_flags(given: Mapping[str, Any], method: type[Client], s: Settings, domains: list[Domain], ranks: int) -> None:
    caveat = "" if s.method in METHODS else ", unless the method's own code reads it"
    _note_idle(given, _idle_flags(method, s, domains, ranks), caveat)
    _note_idle_patterns(s.name_pattern, [*s.sources, *(domain.name for domain in domains)])
    if not s.scored_on:
        say("note: there is no --target, so this run will not be scored at an unseen domain")


def make_plan(given: dict[str, Any], preset: str | None, link: Link, places: Mapping[str, Path]) -> Plan:
    """`places` gives the folders of names that are not looked up. `given["method"]` may be a class."""
    with together(link):
        chosen = given.get("method", Settings.method)
        method, name, checksum = find_method(chosen), name_of(chosen), method_checksum(chosen)
        given = _set_apart(given, own_flags(method))
        if link.size > 1 and not method.federated:
            raise UserError(
                f"--method {name} trains at one site, so there is nothing to spread. Run it without torchrun."
            )
        names = source_names(given, method)
        mine = sources_of_rank(link, len(names), everything=given.get("partition", "single") != "single")
        scored = [given["holdout"]] if given.get("holdout") else [given.get("target"), *given.get("more_targets", ())]
        wanted = [names[i] for i in mine] + [each for each in scored if each and link.rank == 0]
        data_dir = Path(given.get("data_dir", Settings.data_dir))
        where, patterns = [str(places.get(n, n)) for n in wanted], given.get("name_pattern", ())
        domains = read_domains(where, data_dir, given.get("task"), given.get("cuhk03"), patterns)
        for domain, wanted_name in zip(domains, wanted, strict=True):
            domain.name = wanted_name
        sources, targets = domains[: len(mine)], domains[len(mine) :]
        target = targets[0] if targets else None
        for source in sources if given.get("with_test") else ():
            _train_on_test(source)
        for each in (target, *targets[1:]):
            check_distinct(sources, each)
        if untrainable := [domain.name for domain in sources if not domain.splits["train"] and not domain.misnamed]:
            raise UserError(f"{some(untrainable)} has no training images, so it can only be a --target")
        if target and given.get("holdout") and target.task == "reid" and not target.splits["query"]:
            split_for_validation(target)

        found = {"sources": names, "task": domains[0].task, "method": name}
        s = _checked_settings(given | found, preset, method, _are_digits(domains))
    check_agreement(link, domains, s, checksum)
    if link.rank == 0:
        _note_flags(given, method, s, domains, link.size)
    classes = match_classes(sources, target, link) if s.task != "reid" else []
    return Plan(method, s, dict(zip(mine, sources, strict=True)), target, classes, targets[1:], checksum)


@dataclass
class Loaded:
    settings: Settings  # the plan's, with one client if the method pools them
    sites: dict[int, Site]
    target: Target | None
    checksums: dict[str, int]  # of each domain's pixels and labels, by its place on the command line
    targets: list[Target] = field(default_factory=list)  # `target` and any others
    source_tests: list[Target] = field(default_factory=list)
    validation: list[Target] = field(default_factory=list)  # what --validate held back of each source


def _part_of(items: list[Any], part: float, rng: np.random.Generator) -> list[Any]:
    return [items[i] for i in sorted(rng.permutation(len(items))[: round(part * len(items))])]


def _hold_back(source: Domain, part: float, rng: np.random.Generator) -> Domain:
    """Take the validation images out of a source's training split, and return them as a domain to score on."""
    train = source.splits["train"]
    by_label: dict[str, list[Sample]] = {}
    for sample in train:
        by_label.setdefault(sample.label, []).append(sample)
    if source.validation:
        held = source.validation
    elif source.task == "reid":  # whole identities
        held = [sample for group in _part_of(list(by_label.values()), part, rng) for sample in group]
    else:  # the same part of each class
        held = [sample for group in by_label.values() for sample in _part_of(group, part, rng)]
    if len({sample.label for sample in held}) < 2:
        raise UserError(f"--validate {part:g} holds back too little of {source.name} to score on. Raise it.")
    paths = {sample.path for sample in held}
    source.splits["train"] = [sample for sample in train if sample.path not in paths]
    source.notes.append(f"{len(held):,} images{', its own split,' * bool(source.validation)} are kept for validation")
    domain = replace(source, splits={"train" if source.task == "reid" else "test": held}, notes=[], unreadable=[])
    if source.task == "reid":
        split_for_validation(domain)
    return domain


def _test_split(source: Domain, validates: bool) -> Domain | None:
    """Images that choose a round are no test split."""
    seen = source.splits["train"] + source.validation * validates
    return own_test_split(replace(source, splits=source.splits | {"train": seen}))


def load_data(plan: Plan, link: Link, device: torch.device) -> Loaded:
    s, loader = plan.settings, Loader(plan.settings, plan.settings.size)
    for domain in plan.domains:
        check_names(domain, s.skip_bad)
    tests = [_test_split(domain, bool(s.validate)) for domain in plan.sources.values() if s.score_sources]
    held = {}
    for i, domain in plan.sources.items() if s.validate else ():
        held[i] = _hold_back(domain, s.validate, np.random.default_rng([s.seed, i, 3]))
    splits = {i: loader.load(domain, "train") for i, domain in plan.sources.items()}
    if emptied := [plan.sources[i].name for i, split in splits.items() if not split.samples]:
        raise UserError(f"{some(emptied)} has no usable training images. --check lists the problems.")
    targets = [
        Target(domain, loader, plan.classes, s.any_camera, s.camera_norm, s.rerank, s.splits, s.shortlist)
        for domain in plan.targets
    ]
    source_tests = [
        Target(domain, loader, plan.classes, s.any_camera, s.camera_norm, s.rerank, shortlist=s.shortlist)
        for domain in tests
        if domain
    ]
    checksums = {f"source {i + 1}": split.checksum() for i, split in splits.items()}
    for number, each in enumerate(targets, 1):
        checksums["target" if number == 1 else f"target {number}"] = sum(split.checksum() for split in each.splits)
    # No flag that is meant for the target reaches these, so none can change which round is kept.
    validation = [Target(domain, loader, plan.classes, len(domain.cameras()) == 1) for domain in held.values()]
    for i, each in zip(held, validation, strict=True):
        checksums[f"source {i + 1}"] += sum(split.checksum() for split in each.splits)
        plan.sources[i].unreadable += each.domain.unreadable
    scored = (targets[0] if targets else None, checksums, targets, source_tests, validation)

    def site(name: str, table: np.ndarray) -> Site:
        return Site(name, table, {i: split.images for i, split in splits.items()}, len(plan.classes), s, device)

    tables = partition({i: table_of(i, split.samples, plan.classes) for i, split in splits.items()}, s)
    if not plan.method.federated:
        pooled = site("+".join(s.sources), np.concatenate(list(tables.values())))
        steps = sum(s.steps(len(table)) for table in tables.values())
        pooled.steps = max(round(steps * s.per_round / s.clients), 1)
        return Loaded(replace(s, clients=1, per_round=1), {0: pooled}, *scored)
    ranks = ranks_of_clients(link, s)
    sites = {i: site(client_name(i, s), table) for i, table in tables.items() if ranks[i] == link.rank}
    return Loaded(s, sites, *scored)


def client_name(i: int, s: Settings) -> str:
    if s.partition != "single":
        return f"mix#{i + 1}"
    source = s.sources[sources_of_clients(s.clients, len(s.sources))[i]]
    return source if s.clients == len(s.sources) else f"{source}#{i + 1}"


def load_and_show(plan: Plan, link: Link, device: torch.device) -> Loaded:
    try:
        return load_data(plan, link, device)
    finally:
        for domain in plan.domains:
            is_source = any(domain is source for source in plan.sources.values())
            say(f"{'source' if is_source else 'scored on'} {domain}")
            inferred = domain.task_is_a_guess or domain.layout.startswith("a folder per")
            for example in domain.examples()[:1] if inferred else ():
                say(f"  its labels were inferred, as in {example.split(maxsplit=1)[1]}")


def check_data(plan: Plan) -> None:
    """Decode everything, print the counts and every problem, and then try the checks that a run would make."""
    s, problems = plan.settings, 0
    loader = Loader(Settings(cache_gb=0, skip_bad=True, workers=s.workers), s.size)
    for domain in plan.domains:
        for split in domain.splits:
            loader.load(domain, split)
        bad = [f"bad: {problem}" for problem in domain.misnamed + domain.unreadable]
        print(domain, *domain.examples(), *bad, sep="\n  ", flush=True)
        problems += len(bad)
    if problems and not s.skip_bad:
        raise UserError(
            f"{problems:,} bad images, listed above. Replace them, or pass --skip-bad to go on without them."
        )
    if plan.sources:
        sites = load_data(plan, Link(), torch.device("cpu")).sites
        for site in sites.values() if plan.classes else ():
            counts = zip(plan.classes, np.bincount(site.labels, minlength=len(plan.classes)), strict=True)
            print(f"client {site.name}:", ", ".join(f"{name} {count:,}" for name, count in counts))
    for target in () if plan.sources else plan.targets:
        classes = [sample.label for sample in target.splits.get("test", ())]
        Target(target, loader, classes, s.any_camera, random_splits=s.splits)
    print("the data is usable")
