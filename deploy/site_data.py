"""A site's data, which may change during a run. Whoever remains keeps their client, split and classifier rows."""

import contextlib
import json
import os
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data import LABEL, POSITION, Site
from deploy.calls import Message
from federated import Client, State
from fedstyle.checkpoint import atomic, read_archive, save_json
from fedstyle.errors import UserError, say, some
from fedstyle.readers.domain import Domain, Sample
from fedstyle.readers.layouts import pattern_of, read_domain
from fedstyle.settings import Settings
from fedstyle.training.loading import load_and_show, make_site
from fedstyle.training.plan import Plan
from fedstyle.training.protocols import with_test
from fedstyle.training.ranks import Link

Untrained = Callable[[int], State]  # a new client's entries, for so many people
Listing = dict[str, list[Any]]


class SiteData:
    def __init__(self, name: str, flags: dict[str, Any], device: torch.device) -> None:
        self.name, self.flags, self.device, self.out = name, flags, device, Path(flags["out"]).expanduser()
        self.domain = self.read(flags.get("task"))
        self.guessed = self.domain.task_is_a_guess and "task" not in flags

    def read(self, task: str | None) -> Domain:
        folder = str(Path(self.flags["data"]).expanduser().absolute())
        pattern = pattern_of(self.name, self.flags.get("name_pattern", ()))
        domain = read_domain(folder, Path(), task, self.flags.get("cuhk03"), pattern, called=self.name)
        if task not in (None, domain.task):
            raise UserError(f"the run is for {task}, but {folder} is laid out for {domain.task}. Give another --data.")
        if not domain.splits["train"] and not domain.misnamed:
            raise UserError(f"{folder} has no training images. Give another --data.")
        return domain

    def classes(self) -> list[str]:
        if self.domain.task == "reid":
            raise UserError(
                "the run is for classification, which would send the names of this site's labels, and --data was read "
                "as people. If they are classes, pass --task classification."
            )
        return sorted({sample.label for sample in self.domain.splits["train"]})

    def has_changed(self) -> bool:
        return listing_of(self.read(self.domain.task)) != self.listing

    def load(self, request: Message, method: type[Client], s: Settings, untrained: Untrained) -> dict[int, Site]:
        """Its clients, on the images as they are now. The run's record of those never leaves."""
        file, classes = self.out / f"data-{request['run']:d}.json", request["classes"]
        record = json.loads(file.read_bytes()) if file.exists() else {"checksum": request["checksum"]}
        self.domain = self.read(s.task)
        self.listing = listing_of(self.domain)
        if s.task != "reid" and (unknown := set(self.classes()) - set(classes)):
            raise UserError(f"the run began without the classes {some(sorted(unknown))}. Move them out of --data.")

        # A site that was added later is one client, under the number that it was given.
        domain = with_test(self.domain) if s.with_test else self.domain
        units = units_of(domain)
        drawn_from = zlib.crc32(repr(units).encode())
        if s.validate and record.setdefault("drawn_from", drawn_from) != drawn_from:
            domain = with_held(domain, set(record["held"]))
        own = s if self.name in s.sources else replace(s, sources=(self.name,), clients=1, per_round=1)
        plan = Plan(method, own, {own.sources.index(self.name): domain}, [], classes)
        self.loaded = load_and_show(plan, Link(), self.device)
        (domain,), (checksum,) = self.loaded.sources.values(), self.loaded.checksums.values()
        sites, people = self.loaded.sites if own is s else {request["number"]: self.loaded.sites[0]}, {}
        if s.task == "reid":
            for i, table in tables_for(sites, domain.splits["train"], record.get("people", {})).items():
                sites[i] = make_site(sites[i].name, table, sites[i].stores, 0, s, self.device)
                people[str(i)] = people_of(sites[i], domain.splits["train"])
        fewest = min(min(len(site), site.steps * s.batch_size) for site in sites.values())
        if fewest < self.flags["min_images"]:
            raise UserError(
                f"a turn would see only {fewest} images, and its upload could give them away. Ask for longer turns or "
                f"fewer clients, or pass --min-images {fewest} to agree."
            )

        if record["checksum"] not in (None, checksum):
            self.accept(request["run"], record, people, untrained)
        held = sorted(set(units) - set(units_of(domain)))
        save_json(file, record | {"checksum": checksum, "listing": self.listing, "people": people, "held": held})
        self.about = {"checksum": checksum, "clients": {i: [len(site), site.classes] for i, site in sites.items()}}
        self.about |= {"counts": domain.counts(), "generated": "generated data" in domain.layout}
        self.about |= {"least": self.flags["min_sites"], "change": record.get("change", {})}
        return sites

    def accept(self, run: int, record: Message, people: dict[str, list[str]], untrained: Untrained) -> None:
        """Every kept state loses the rows of those who have gone. Each then names its people, in case of a kill."""
        record["change"], words = changes_in(record.get("listing", self.listing), self.listing)
        if "listing" not in record:
            words = "version 0.1 kept no list of it, so every person's classifier row starts afresh"
        if not self.flags["accept_changes"]:
            raise UserError(f"this site's data has changed: {words}. Pass --accept-changes to go on with it.")
        say(f"this site's data has changed, and trains as it is now from the next round: {words}")
        for i, new in people.items():
            for file in self.out.glob(f"clients/{run}-{i}-*.pt"):
                state = read_archive(file, "client state")
                old = state.pop("people", record.get("people", {}).get(i, []))
                with atomic(file) as opened:
                    torch.save(with_rows_for(state, old, new, untrained) | {"people": new}, opened)


def name_in(domain: Domain, sample: Sample) -> str:
    return sample.path.removeprefix(f"{domain.root}{os.sep}") + (f" {tuple(sample.box)}" if sample.box else "")


def listing_of(domain: Domain) -> Listing:
    """Each image's split, label and camera, and its file's size and time."""
    listing: Listing = {}
    for split, samples in (domain.splits | {"validation": domain.validation}).items():
        for sample in samples:
            with contextlib.suppress(OSError):  # it has just gone
                file = os.stat(sample.path)
                entry = [split, sample.label, sample.camera, file.st_size, file.st_mtime_ns]
                listing.setdefault(name_in(domain, sample), entry)
    return listing


def changes_in(old: Listing, new: Listing) -> tuple[dict[str, int], str]:
    """How many images were added, removed or altered, which the server is told; and which, for the site's operator."""
    both = [name for name in new if name in old and new[name] != old[name]]
    images = {"added": sorted(new.keys() - old.keys()), "removed": sorted(old.keys() - new.keys()), "altered": both}
    words = [f"{len(names):,} images {how} ({some(names, 2)})" for how, names in images.items() if names]
    was, now = ({entry[1] for entry in listing.values()} for listing in (old, new))
    words += [f"{how} labels: {some(sorted(of))}" for how, of in (("new", now - was), ("lost", was - now)) if of]
    return {how: len(names) for how, names in images.items()}, "; ".join(words)


def units_of(domain: Domain) -> list[str]:
    """For each training image, what --validate holds back whole: its person, or itself."""
    return [sample.label if domain.task == "reid" else name_in(domain, sample) for sample in domain.splits["train"]]


def with_held(domain: Domain, held: set[str]) -> Domain:
    """A new draw from other data would hold back images that have trained."""
    samples = [sample for sample, unit in zip(domain.splits["train"], units_of(domain), strict=True) if unit in held]
    return replace(domain, validation=domain.validation or samples)


def people_of(site: Site, samples: list[Sample]) -> list[str]:
    """In the order of its classifier's rows."""
    firsts = np.unique(site.table[:, LABEL], return_index=True)[1]
    return [samples[position].label for position in site.table[firsts, POSITION]]


def tables_for(sites: dict[int, Site], samples: list[Sample], known: dict[str, list[str]]) -> dict[int, np.ndarray]:
    """Each client's images, where those of the `known` people stay with the clients that they had."""
    owners = {person: i for i, site in sites.items() for person in people_of(site, samples)}
    owners |= {person: int(i) for i, people in known.items() for person in people}
    table = np.concatenate([site.table for site in sites.values()])
    table = table[table[:, POSITION].argsort()]
    return {i: table[[owners[sample.label] == i for sample in samples]] for i in sites}


def with_rows_for(state: State, old: list[str], new: list[str], untrained: Untrained) -> State:
    """The entries that grow with the number of people have a row for each."""
    fresh, larger, state = untrained(len(new)), untrained(len(new) + 1), dict(state)
    rows = {person: row for row, person in enumerate(old)}
    kept = [row for row, person in enumerate(new) if person in rows]
    for key in state.keys() & fresh.keys():
        dims = [dim for dim, size in enumerate(fresh[key].shape) if size != larger[key].shape[dim]]
        value, state[key] = state[key], fresh[key].cpu().clone() if dims else state[key]
        if len(dims) == 1 and fresh[key].shape[dims[0]] == len(new):  # an entry of any other form starts afresh
            state[key].movedim(dims[0], 0)[kept] = value.movedim(dims[0], 0)[[rows[new[row]] for row in kept]]
    return state
