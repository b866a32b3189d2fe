"""Rounds and scores whose clients are at the sites, and what the server knows of those."""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import federated
from data import sources_of_clients
from deploy.calls import Caller, Message
from deploy.fixed_point import average_in, zeros_for
from deploy.masks import unmask
from federated import START, Client, Sender, ServerHalf, State, Turn, bytes_of, first_non_finite, seeded
from fedstyle.checkpoint import atomic, read_archive, save_json
from fedstyle.errors import UserError, say, some
from fedstyle.methods.networks import late_keys
from fedstyle.settings import Settings
from fedstyle.trained import TrainedModel
from fedstyle.training.folder import RunFolder
from fedstyle.training.loading import client_name
from fedstyle.training.rounds import Line, NewClient


class Again(Exception):
    """An attempt at a round has lost a site, or has learnt something new of one."""


def fault_in(tensors: Any, like: State) -> str | None:
    """Why these are not finite tensors, with the names, shapes and types of `like`."""
    if not all(isinstance(value, Tensor) and not value.is_meta for value in tensors.values()):
        return "it sent something other than tensors"
    if odd := tensors.keys() ^ like.keys():
        return f"its upload has other names ({some(sorted(map(repr, odd)), 3)})"
    for key, value in like.items():
        if (tensors[key].shape, tensors[key].dtype, tensors[key].layout) != (value.shape, value.dtype, value.layout):
            return f"its upload has another shape or type ({key})"
    name = first_non_finite(tensors)
    return name and f"it sent values that are not finite ({name!r})"


@dataclass
class Roster:
    """sites.json: what the server knows of the sites, so that it can go on after a fault while one is absent."""

    out: Path
    run: int  # which keeps a site from mixing the states of two runs
    names: list[str]
    task: str
    digits: bool
    classes: list[str]
    sites: dict[str, Message] = field(default_factory=dict)  # its clients are [number, name, images, labels]
    delivered: dict[str, int] = field(default_factory=dict)  # after how many rounds each got the final model

    @classmethod
    def load(cls, out: Path, names: list[str]) -> "Roster":
        try:
            roster = cls(out, **json.loads((out / "sites.json").read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(
                f"{out} holds a run, but no whole sites.json of one across sites. Choose another --out."
            ) from error
        if missing := [name for name in roster.names if name not in names]:
            raise UserError(f"the run in {out} has {some(missing)} too. Use kits for all, and --revoke any that left.")
        return roster

    def save(self) -> None:
        save_json(self.out / "sites.json", {name: value for name, value in asdict(self).items() if name != "out"})

    def clients_of(self, name: str, s: Settings) -> dict[int, str]:
        """Their numbers and names. A site that was added later is one client, after the founders'."""
        source = self.names.index(name)
        if name not in s.sources:
            return {s.clients + source - len(s.sources): name}
        owners = sources_of_clients(s.clients, len(s.sources))
        return {i: client_name(i, s) for i, owner in enumerate(owners) if owner == source}

    def note(self, name: str, about: Any, s: Settings, round: int) -> None:
        """What a site says of its data, as it will train from `round` on."""
        clients: list[Any] = [[i, client, *about["clients"][i]] for i, client in self.clients_of(name, s).items()]
        old, images, change = self.sites.get(name, {}), sum(row[2] for row in clients), about.pop("change")
        if not old:
            say(f"{name} has joined with {images:,} images")
        elif old["checksum"] != about["checksum"]:
            old["changes"] = [*old.get("changes", ()), {"round": round + 1, "images": images, **change}]
            say(f"{name}'s data has changed: {some(f'{key} {n:,}' for key, n in old['changes'][-1].items())}")
        self.sites[name] = old | about | {"clients": clients}
        self.save()


@dataclass
class Remote:
    """As much of a `data.Site` as the server reads."""

    site: str
    name: str
    images: int
    classes: int

    def __len__(self) -> int:
        return self.images


class SiteRounds:
    """The `Rounds` of `run.fit`. A round that loses a site is played again, so it depends only on who finishes it."""

    def __init__(
        self, s: Settings, new_client: NewClient, folder: RunFolder, caller: Caller, roster: Roster, opening: Message
    ) -> None:
        self.settings, self.new_client, self.folder = s, new_client, folder
        self.caller, self.roster, self.opening, self.plain = caller, roster, opening, opening["plain"]
        self.took_part = [set(line["clients"]) for line in (folder.newest() or {}).get("metrics", ())]
        self.started: set[str] = set()  # by this process, whose flags for scoring may be new
        self.sent_bytes = 0
        self.file = folder.path / "sum.pt"  # of the newest masked round
        self.saved = read_archive(self.file, "masked sum") if self.file.exists() else {}
        if not roster.sites:
            self.present()
        self.late = late_keys(self.untrained(s.rounds - 1))
        self.server_half = ServerHalf(s, self.untrained(0), {})

    @property
    def clients(self) -> dict[int, Any]:
        return {i: Remote(site, *row) for site, about in self.roster.sites.items() for i, *row in about["clients"]}

    def untrained(self, round: int) -> Client:
        with seeded(self.settings.seed, 0, 0, START):
            return self.new_client(self.clients[min(self.clients)], Turn(round))

    def present(self, least: int = 1) -> list[str]:
        """Those that can take part, once there are enough. Any that have not started, or have restarted, start."""
        while True:
            names = self.caller.present(least)
            if self.started.issuperset(names):
                return names
            self.roster.names += [name for name in names if name not in self.roster.names]
            requests = {}
            for name in [name for name in names if name not in self.started]:
                number = min(self.roster.clients_of(name, self.settings))
                checksum = self.roster.sites.get(name, {}).get("checksum")
                requests[name] = self.opening | {"sites": self.caller.names, "number": number, "checksum": checksum}
            for name, answer in self.caller.ask(requests).items():
                self.roster.note(name, answer["about"], self.settings, len(self.took_part))
                self.started.add(name)

    def play(self, round: int) -> Line:
        s, half, client = self.settings, self.server_half, self.untrained(round)
        played = self.saved if self.saved.get("of") == [self.roster.run, round] else {}
        self.round, self.faults, self.saved = round, dict[str, str](), {}
        self.sends_late = bool(played or not self.plain or s.eval_every or s.keep_best)  # a model may be needed
        entries = client.state_dict()
        uploaded = {key: value for key, value in entries.items() if client.uploads(key)}
        self.like = uploaded | {key: value for key, value in entries.items() if key in self.late and self.sends_late}
        half.state = {key: value for key, value in half.state.items() if key not in self.late}
        uploads: dict[Any, State] = {}
        while not uploads:
            if not played:
                self.draw()
            began = time.monotonic() - self.caller.waited
            try:
                played = played or self.train()
                uploads = self.plain_uploads() if self.plain and "total" not in played else self.masked_sum(played)
            except Again:
                played = {}

        for i, upload in uploads.items():
            upload = {key: upload[key].to(value.device) for key, value in uploaded.items()}
            if i is None:
                half.server.receive(upload, 1.0)
            else:
                name = self.clients[i].name
                half.receive(Sender(i, name, round, played["line"]["clients"][name]), upload, self.shares[i])
        half.aggregate(round)
        layers = [{key: upload[key] for key in self.late if key in upload} for upload in uploads.values()]
        half.state |= federated.weighted_average(layers, [half.weights.get(i, 1) for i in uploads])
        self.took_part.append(set(played["line"]["clients"]))
        self.sent_bytes += played["bytes"] + len(self.took_part[-1]) * bytes_of(uploaded)
        return played["line"] | {"seconds": time.monotonic() - self.caller.waited - began}

    def draw(self) -> None:
        """This round's clients, from the sites that can take part. More are drawn if they are at too few sites."""
        s, half, names, least = self.settings, self.server_half, list[str](), 1
        while len(names) < least:
            names = [name for name in self.present(least) if name not in self.faults]
            least = max((self.roster.sites[name]["least"] for name in names), default=1)
            if self.faults and len(names) < least:
                reasons = "; ".join(f"{name}: {why}" for name, why in self.faults.items())
                raise FloatingPointError(f"round {self.round + 1} has too few sound uploads ({reasons})")
        clients = self.clients
        weights = {
            i: federated.weight_of(clients[i], s) for i in sorted(clients) if clients[i].site in self.caller.names
        }
        half.weights = {i: weight for i, weight in weights.items() if clients[i].site in names}
        half.settings = replace(s, per_round=s.per_round if s.per_round < s.clients else len(clients))
        while len({clients[i].site for i in half.participants(self.round)}) < least:
            half.settings = replace(s, per_round=half.settings.per_round + 1)
        self.fraction = sum(weights[i] for i in half.participants(self.round)) / sum(weights.values())
        self.shares, self.drawn = half.shares(half.participants(self.round)), dict[str, list[int]]()
        for i in self.shares:
            self.drawn.setdefault(clients[i].site, []).append(i)

    def ask(self, what: str, request: Message, of_clients: dict[int, Any], like: State | None = None) -> Message:
        """One step of an attempt, at the sites of `of_clients`. Each gets its own. Uploads must be `like`."""
        requests = {}
        for name, clients in self.drawn.items():
            if own := {i: of_clients[i] for i in clients if i in of_clients}:
                requests[name] = {"ask": what, "round": self.round, "clients": own} | request
        answers = self.caller.ask(requests)
        for name, answer in answers.items():
            trouble = answer.get("trouble")
            if trouble == "changed":
                self.roster.note(name, answer["about"], self.settings, self.round)
            if trouble == "restarted":
                self.started.discard(name)
            fault = fault_in(answer["upload"], like) if like and not trouble else None
            if fault or trouble == "diverged":
                self.faults[name] = fault or "its training diverged"
                say(f"warning: {name} is left out: {self.faults[name]}")
        if any(name not in answers or "trouble" in answers[name] or name in self.faults for name in requests):
            raise Again
        return answers

    def train(self) -> Message:
        """New keys, sealed messages and the clients' turns. The uploads stay at the sites."""
        clients, senders = self.clients, self.server_half.senders(self.round)
        turns = {i: [n for n, names in enumerate(self.took_part) if clients[i].name in names][-2:] for i in self.shares}
        parties = {name: self.roster.sites[name]["checksum"] for name in self.drawn}
        request = {"state": self.server_half.state, "fraction": self.fraction, "parties": parties}
        answers = self.ask("open", request | {"late": self.sends_late}, turns)
        keys = {"adverts": {name: answer["advert"] for name, answer in answers.items()}}

        receivers = {sender: (i, clients[i].site) for i, sender in senders.items()}
        sent = self.ask("share", keys, receivers)
        messages = {i: (j, clients[j].site, sent[clients[j].site]["messages"][j]) for i, j in senders.items()}

        self.folder.writer.flush()  # the last round must be on the disk before a site forgets anything of it
        given = {i: (share, messages.get(i)) for i, share in self.shares.items()}
        trained = self.ask("train", keys, given)
        line = {"clients": {clients[i].name: trained[clients[i].site]["losses"][i] for i in self.shares}}
        if left_out := self.faults | dict.fromkeys(sorted(self.caller.absent), "absent"):
            line["left_out"] = left_out
        size = sum(answer["bytes"] for answer in sent.values())
        return {"of": [self.roster.run, self.round], "line": line, "bytes": size} | keys

    def plain_uploads(self) -> dict[int, State]:
        uploads: dict[int, State] = {}
        for part in range(max(map(len, self.drawn.values()))):
            wave = dict.fromkeys(own[part] for own in self.drawn.values() if part < len(own))
            answers = self.ask("upload", {"part": part}, wave, self.like)
            uploads |= {self.drawn[name][part]: answer["upload"] for name, answer in answers.items()}
        return dict(sorted(uploads.items()))

    def collect(self) -> Message:
        """All n sites send an nth of their uploads at once, so the server holds no more than one upload at a time."""
        total = zeros_for(self.like, self.server_half.state)
        for part, summed in enumerate(total.tensor_split(len(self.drawn))):
            answers = self.ask("upload", {"part": part}, dict.fromkeys(self.shares), {"masked": summed})
            for answer in answers.values():
                summed += answer.pop("upload")["masked"]
        return {"total": total, "last": answers}

    def masked_sum(self, played: Message) -> dict[None, State]:
        """The average, as an upload from nobody. Once a site reveals, no other sum of this round may be taken, so this
        one is saved first. Then all its sites but one must reveal, and are waited for."""
        if "total" not in played:
            played = played | self.collect()
            with atomic(self.file) as file:
                torch.save(played, file)
        last, revealed = played["last"], dict[str, Any]()
        needed = max(len(last) - 1, 1)
        while sum(map(bool, revealed.values())) < needed:
            if sum(bool(revealed.get(name, name in self.caller.names)) for name in last) < needed:
                raise Again  # too many are revoked, or have forgotten it, so it can never be unmasked
            requests = {}
            for name in last.keys() - revealed.keys():
                requests[name] = {"ask": "reveal", "round": self.round, "public": played["adverts"][name]["public"]}
                requests[name]["pieces"] = {sender: answer["pieces"][name] for sender, answer in last.items()}
            revealed |= {name: answer.get("pieces") for name, answer in self.caller.ask(requests).items()}
        total = unmask(played["total"], {name: of for name, of in revealed.items() if of})
        average = average_in(total, self.like, self.server_half.state)
        return {None: self.like | self.server_half.state | next(iter(last.values()))["steps"] | average}

    def late_layers(self, keys: list[str], round: int) -> State:
        """They came with the round's uploads, since a second sum might be over other sites."""
        if not self.server_half.state.keys() >= set(keys):
            raise UserError(f"the sites kept some layers at home in round {round + 1}. Give --rounds {round + 2}.")
        return {}

    def source_scores(self, model: TrainedModel, validation: bool) -> Line:
        """Each site scores its own images, and sends the scores alone."""
        request = {"ask": "score", "validation": validation, "state": model.state_dict()}
        while True:
            self.present()
            answers = dict(sorted(self.caller.ask_enough(request).items()))
            if not any("trouble" in answer for answer in answers.values()):
                return {name: answer["score"] for name, answer in answers.items() if answer["score"]}
            self.started.clear()  # one has restarted

    def summary(self, metrics: list[Line]) -> Line:
        summary: Line = {"sources": [], "checksums": {}, "sites": {}}
        for number, name in enumerate(self.roster.names, 1):
            about, own = self.roster.sites.get(name, {}), set(self.roster.clients_of(name, self.settings).values())
            rounds = [line["round"] for line in metrics if own & line["clients"].keys()]
            summary["sites"][name] = {"rounds": rounds, "changes": about.get("changes", [])}
            if missed := sum(name in line.get("left_out", ()) for line in metrics):
                say(f"note: {name} was left out of {missed} of the {len(metrics)} rounds. metrics.jsonl says why.")
            if about:
                layout = "at its site" + ", generated data" * about["generated"]
                summary["sources"].append(about["counts"] | {"name": name, "root": None, "layout": layout})
                summary["checksums"][f"source {number}"] = about["checksum"]
        return summary
