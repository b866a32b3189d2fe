"""From flags to a checked plan: the method, the settings, the domains, and this process's clients."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data import Loader, Site, partition, sources_of_clients, table_of
from domain import Domain, natural
from errors import UserError, some
from federated import Client, Link
from files import plain
from layouts import read_domains
from methods import METHODS, find_method, method_checksum, name_of, own_flags
from progress import say
from ranks import check_agreement, ranks_of_clients, sources_of_rank, together
from ranks import check_distinct_across_ranks as check_distinct_across_ranks
from scoring import Target, own_test_split, split_for_validation
from settings import GROUP_OF, METHOD_GROUPS, Settings, as_flag, resolve
from settings import differences as differences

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
            "Rename or move them, or pass --skip-bad to go on without them. --check lists them all."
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
    if method.convolutional_only and s.backbone == "vit":
        raise UserError(
            f"--method {s.method} needs a convolutional backbone, not vit. Use --backbone resnet50, or another method."
        )
    if s.method == "fedbn" and s.backbone == "convnet":
        raise UserError("--method fedbn needs BatchNorm layers, and convnet has none. Use --backbone tiny.")


def check_storable(s: Settings) -> None:
    """A method's own flag that result.json can't hold would otherwise end the run after its last round."""
    for name, value in vars(s).items():
        items = value if isinstance(value, tuple) else [value]
        if name not in GROUP_OF and not all(type(item) in PLAIN for item in items):
            raise UserError(
                f"{as_flag(name)} is {value!r}, which cannot be saved with the run. Make the flag a number, text, a "
                "switch or a list of those, and convert it where it is used."
            )


def make_plan(given: dict[str, Any], preset: str | None, link: Link, places: Mapping[str, Path]) -> Plan:
    """`places` gives the folders of names that are not looked up. `given["method"]` may be a class."""
    with together(link):
        chosen = given.get("method", Settings.method)
        method, name, checksum = find_method(chosen), name_of(chosen), method_checksum(chosen)
        if link.size > 1 and not method.federated:
            raise UserError(
                f"--method {name} trains at one site, so there is nothing to spread. Run it without torchrun."
            )
        names = source_names(given, method)
        mine = sources_of_rank(link, len(names), everything=given.get("partition") == "multi")
        scored = [given["holdout"]] if given.get("holdout") else [given.get("target"), *given.get("more_targets", ())]
        wanted = [names[i] for i in mine] + [each for each in scored if each and link.rank == 0]
        data_dir = Path(given.get("data_dir", Settings.data_dir))
        domains = read_domains(
            [str(places.get(n, n)) for n in wanted], data_dir, given.get("task"), given.get("cuhk03")
        )
        for domain, wanted_name in zip(domains, wanted, strict=True):
            domain.name = wanted_name
        sources, targets = domains[: len(mine)], domains[len(mine) :]
        target = targets[0] if targets else None
        for each in (target, *targets[1:]):
            check_distinct(sources, each)
        if untrainable := [domain.name for domain in sources if not domain.splits["train"] and not domain.misnamed]:
            raise UserError(f"{some(untrainable)} has no training images, so it can only be a --target")
        if target and given.get("holdout") and target.task == "reid" and not target.splits["query"]:
            split_for_validation(target)

        digits = all(plain(domain.root.name) in DIGIT_DOMAINS for domain in domains)
        found = {"sources": names, "task": domains[0].task, "method": name}
        s = resolve(given | found, preset, digits, method.defaults, own_flags(method))
        check_method_fits(method, s)
        check_storable(s)
    check_agreement(link, domains, s, checksum)
    for key in given if name in METHODS and link.rank == 0 else ():
        if GROUP_OF.get(key) in METHOD_GROUPS and GROUP_OF[key] not in re.split("[+-]", name):
            say(f"note: {as_flag(key)} has no effect on --method {name}")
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


def load_data(plan: Plan, link: Link, device: torch.device) -> Loaded:
    s, loader = plan.settings, Loader(plan.settings, plan.settings.size)
    for domain in plan.domains:
        check_names(domain, s.skip_bad)
    splits = {i: loader.load(domain, "train") for i, domain in plan.sources.items()}
    if emptied := [plan.sources[i].name for i, split in splits.items() if not split.samples]:
        raise UserError(f"{some(emptied)} has no usable training images. --check lists the problems.")
    targets = [Target(domain, loader, plan.classes, s.any_camera, s.camera_norm) for domain in plan.targets]
    tests = [own_test_split(domain) for domain in plan.sources.values() if s.score_sources]
    source_tests = [Target(domain, loader, plan.classes, s.any_camera, s.camera_norm) for domain in tests if domain]
    checksums = {f"source {i + 1}": split.checksum() for i, split in splits.items()}
    for number, each in enumerate(targets, 1):
        checksums["target" if number == 1 else f"target {number}"] = sum(split.checksum() for split in each.splits)
    scored = (targets[0] if targets else None, checksums, targets, source_tests)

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
    if s.partition == "multi":
        return f"mix#{i + 1}"
    source = s.sources[sources_of_clients(s.clients, len(s.sources))[i]]
    return source if s.clients == len(s.sources) else f"{source}#{i + 1}"
