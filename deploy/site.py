"""A site: what it answers to each of the server's requests. Nothing leaves but through `Site.leaving`."""

import argparse
import hashlib
import itertools
import json
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path

from deploy import flare
from deploy.calls import OWN, REMINDER, Inbox, Message, decode, encode
from deploy.kits import Kit
from deploy.masks import Attempt, Reveals, steps_of, unseal
from deploy.site_data import SiteData
from deploy.terms import Flags, check_sum, check_terms, contents_of, method_of, settings_of
from federated import START, Client, SiteHalf, State, Turn, bytes_of, first_non_finite, seeded
from fedstyle.checkpoint import atomic, read_archive
from fedstyle.errors import UserError, say, some, writing
from fedstyle.methods.networks import late_keys, new_client, own_network
from fedstyle.models.backbones import backbone_of
from fedstyle.models.extractor import Extractor, Spec
from fedstyle.settings import restored
from fedstyle.trained import scored_part
from fedstyle.training.devices import precision_of, using_device
from fedstyle.training.folder import RunFolder
from fedstyle.training.plan import are_digits
from fedstyle.training.rounds import checked_turn
from reid_model import place

IN_A_ROUND = ("share", "train", "upload")
REQUESTS = ("hello", "classes", "start", "open", *IN_A_ROUND, "reveal", "score", "finish", "end", "revoked")
GRACE = 30.0  # seconds for which a site that has the final model waits for a server that is gone


class Site:
    """It takes no name of a file, and no code, from a request."""

    def __init__(self, kit: Kit, flags: Flags, device: torch.device) -> None:
        self.kit, self.name, self.flags, self.device = kit, kit.name, flags, device
        self.out = Path(flags["out"]).expanduser()
        self.ended = self.out / ".ended"  # model.pt is the last round's
        self.reveals = Reveals(self.out / "revealed.json")
        self.data = SiteData(kit.name, flags, device)
        self.started: Message = {}  # the request that the images were loaded for, less its weights
        self.attempt: Attempt | None = None
        self.noted: Message = {}  # for the log's next line
        self.dismissed = False

    def what_leaves(self) -> str:
        classes = f", and the classes {some(self.data.classes())}" if self.data.domain.task != "reid" else ""
        return (
            f"What will leave {self.name}: each round, its weights and statistics of its images' features, masked "
            "unless the run is --plain; its mean losses; any message for another site, sealed; scores, if the run asks "
            f"for them; counts of its images and labels, and a checksum of them{classes}. All of it is logged in "
            f"{self.out / 'sent.jsonl'}."
        )

    # Joining a run

    def join(self, request: Message) -> None:
        name, self.method = method_of(request, self.flags)
        self.run, self.settings = int(request["run"]), settings_of(request, self.flags, name, self.method)
        s, spec = self.settings, Spec(**request["spec"])
        check_terms(request, self.flags, s)
        if s.task != "reid":
            self.data.classes()  # a server may have bare folders read as people, but never people as classes
        if any(not file.name.startswith(f"{self.run}-") for file in self.out.glob("clients/*.pt")):
            raise UserError(f"{self.out} holds this site's part of another run. Choose another --out.")
        backbone_of(spec.backbone)  # a name from a table, never a place
        with seeded(s.seed, 0, 1, START):
            network = own_network(self.method, Extractor(spec), s)
        network.load_state_dict(request["start"])
        self.network = place(network, self.device)
        self.load(request)
        client = self.half.untrained(s.rounds - 1)
        how = "which the server sees" if request["plain"] else "masked, so that the server sees only a sum"
        message = " It also sends another client a sealed message." if self.method.share is not Client.share else ""
        say(f"joined, on {self.device}. A turn sends an upload, {how}: {contents_of(client)}.{message}")
        self.late, self.model = late_keys(client), scored_part(client, request["classes"])

    def new_client(self, classes: int, turn: Turn) -> Client:
        precision = precision_of(self.settings, self.device, self.method)
        return new_client(self.method, self.network, classes, self.settings, turn, self.device, precision)

    def load(self, request: Message) -> None:
        def untrained(people: int) -> State:
            with seeded(self.settings.seed, 0, 0, START):
                return self.new_client(people, Turn()).state_dict()

        sites = self.data.load(request, self.method, self.settings, untrained)
        self.half = SiteHalf(
            self.settings, sites, lambda site, turn: self.new_client(site.classes, turn), {}, checked_turn
        )

    # Its clients' private states

    def file_of(self, client: int, round: int) -> Path:
        return self.out / "clients" / f"{self.run}-{int(client)}-{int(round)}.pt"

    def recall(self, client: int) -> None:
        """Its state after the last round in which the server took its upload. A later turn never happened."""
        self.half.private = {}
        for turn in self.opened["clients"][client][-1:]:
            if not self.file_of(client, turn).exists():
                raise UserError(
                    f"{self.out} lacks what this site kept from round {turn + 1}. Give the --out that it had then."
                )
            self.half.private[client] = read_archive(self.file_of(client, turn), "client state")
            self.half.private[client].pop("people", None)

    def keep(self, client: int, round: int) -> None:
        """The server may yet lose its newest round, so the states of its last two turns stay too."""
        with writing(self.out):
            (self.out / "clients").mkdir(exist_ok=True)
            with atomic(self.file_of(client, round)) as file:
                torch.save({key: value.cpu() for key, value in self.half.private[client].items()}, file)
            needed = {self.file_of(client, each) for each in (*self.opened["clients"][client], round)}
            for path in set(self.out.glob(f"clients/{self.run}-{int(client)}-*.pt")) - needed:
                path.unlink()

    # The requests

    def hello(self, request: Message) -> Message:
        return {"task": self.data.domain.task, "guessed": self.data.guessed, "digits": are_digits([self.data.domain])}

    def classes(self, request: Message) -> Message:
        """Bare folders may be named for people. They count as classes if an operator says so, or the target has one."""
        classes = self.data.classes()
        if self.data.guessed and not request["task_was_given"] and not set(classes) & set(request["at_target"]):
            raise UserError(
                f"the names {some(classes, 3)} would be sent as classes, but the server's target has none of them. "
                "Pass --task reid if they are people, and otherwise --task classification."
            )
        return {"classes": classes}

    def start(self, request: Message) -> Message:
        self.noted = {key: request[key] for key in ("method", "settings", "sites", "plain")}
        terms = {key: value for key, value in request.items() if key not in ("start", "sites")} | {"checksum": None}
        if terms != self.started:
            self.attempt, self.started = None, {}
            self.join(request)
            self.started = terms
        return {"about": self.data.about}

    def open(self, request: Message) -> Message:
        """An attempt at a round begins with a look at the data, and with new keys."""
        self.attempt, self.opened, parties = None, request, request["parties"]
        self.uploads: list[State] = []
        if self.data.has_changed():
            self.load(self.started)
        if parties[self.name] != self.data.about["checksum"]:
            return {"trouble": "changed", "about": self.data.about}
        check_sum(len(parties), self.flags)
        attempt = Attempt(self.kit, request["state"], parties)
        if not self.started["plain"]:
            self.reveals.check(attempt)
        self.attempt = attempt
        self.half.receive(request["state"], request["fraction"])
        return {"advert": attempt.advertise()}

    def share(self, request: Message, attempt: Attempt) -> Message:
        attempt.agree(request["adverts"])
        sealed, size = {}, 0
        for i, (receiver, site) in request["clients"].items():
            self.recall(i)
            message = self.half.message(i, self.opened["round"])
            for key, value in message.items():
                if value.squeeze().ndim > 2 and not self.flags["allow_images"]:
                    raise UserError(f"the message {key!r} is shaped like images. Pass --allow-images to agree.")
                self.noted.setdefault("sealed", {})[f"{i}/{key}"] = {"for": site, "shape": [*value.shape]}
            if spoilt := first_non_finite(message):
                raise FloatingPointError(f"the message {spoilt!r} is not finite")
            sealed[i], size = attempt.seal(site, encode(message), [i, receiver]), size + bytes_of(message)
        return {"messages": sealed, "bytes": size}

    def train(self, request: Message, attempt: Attempt) -> Message:
        attempt.agree(request["adverts"])
        self.ended.unlink(missing_ok=True)
        round, losses = self.opened["round"], {}
        for i, (share, received) in request["clients"].items():
            self.recall(i)
            message = {}
            if received:
                sender, site, sealed = received
                message = decode(unseal(attempt.seals[site], sealed, [sender, i]))
            upload, losses[i] = self.half.local_train(i, round, message)
            upload |= {key: self.half.private[i][key] for key in self.late if self.opened["late"]}
            if not self.started["plain"]:
                attempt.add(upload, share)
                upload = self.steps_in(upload)
            self.uploads.append({key: value.cpu() for key, value in upload.items()})
            self.keep(i, round)
            loss = f" | loss {losses[i]['loss']:.2f}" if "loss" in losses[i] else ""
            say(f"round {round + 1}/{self.settings.rounds} | {self.half.sites[i].name}{loss}")
        return {"losses": losses}

    def steps_in(self, upload: State) -> State:
        """Eq. 9 copies whole numbers from one client, so none may be private. BatchNorm's count steps."""
        steps = steps_of(upload)
        for key in upload.keys() & self.half.state.keys() - steps.keys():
            if not (upload[key].is_floating_point() or upload[key].cpu().equal(self.half.state[key])):
                raise UserError(f"{key} holds whole numbers, which are not averaged. Make them floats, or use --plain.")
        return steps

    def upload(self, request: Message, attempt: Attempt) -> Message:
        """A part at a time, as FLARE takes no answer over 4 GiB: one client's upload, or some of their masked sum."""
        self.noted = {"upload": "plain" if self.started["plain"] else "masked", "part": request["part"] + 1}
        if self.started["plain"]:
            return {"upload": self.uploads[request["part"]]}
        answer = attempt.masked(request["part"])
        if "pieces" in answer:
            self.reveals.expect(attempt)
            self.attempt, answer["steps"] = None, self.uploads[0]
        return answer

    def reveal(self, request: Message) -> Message:
        return {"pieces": self.reveals.reveal(request["public"], request["pieces"])}

    def score(self, request: Message) -> Message:
        self.model.load_state_dict(request["state"])
        targets = self.data.loaded.validation if request["validation"] else self.data.loaded.source_tests
        return {"score": targets[0].score(self.model) if targets else None}

    def finish(self, request: Message) -> Message:
        with atomic(self.out / "model.pt") as file:
            file.write(request["model"].numpy().data)
        self.ended.touch()
        return {}

    def end(self, request: Message) -> Message:
        if not self.ended.exists():
            raise UserError(f"the run has ended, but {self.out} did not get its model. Copy the server's model.pt.")
        self.dismissed = True
        return {}

    def revoked(self, request: Message) -> Message:
        raise UserError("the server's operator has revoked this site. It gets no further turn or model.")

    def answer(self, request: Message) -> Message:
        ask, self.noted = request.get("ask"), {}
        if ask not in REQUESTS:
            raise UserError("the server sent a request that this version does not know. Install its version.")
        if (ask in ("open", "score") and not self.started) or (ask in IN_A_ROUND and not self.attempt):
            return {"trouble": "restarted"}
        if ask not in IN_A_ROUND:
            return getattr(self, ask)(request)
        try:
            return getattr(self, ask)(request, self.attempt)
        except FloatingPointError as error:
            say(f"warning: {error}. Nothing of this round is sent.")
            self.attempt = None
            return {"trouble": "diverged"}

    def leaving(self, request: Message, answer: Message) -> bytes:
        """An answer is logged before it can leave."""
        body, tensors, values = encode(answer), {}, {}
        for path, value in tree_flatten_with_path(answer)[0]:
            name = "/".join(str(*asdict(step).values()) for step in path)  # type: ignore[call-overload]
            if isinstance(value, Tensor):
                tensors[name] = {"shape": list(value.shape), "bytes": value.nbytes}
            else:
                values[name] = f"{len(value)} bytes" if isinstance(value, bytes) else value
        line = {"time": datetime.now(timezone.utc).isoformat(timespec="seconds"), "request": str(request.get("ask"))}
        line |= {"round": request["round"] + 1} if isinstance(request.get("round"), int) else {}
        sent = {"bytes": len(body), "sha256": hashlib.sha256(body).hexdigest(), "values": values, "tensors": tensors}
        with writing(self.out), open(self.out / "sent.jsonl", "a", encoding="utf-8") as log:
            log.write(json.dumps(line | self.noted | sent, default=repr) + "\n")
        return body


def respond(site: Site, inbox: Inbox, number: tuple[int, int], request: Message) -> None:
    try:
        answer = site.answer(request)
    except Exception:
        site.noted = site.noted if request.get("ask") == "start" else {}
        inbox.put_last(number, site.leaving(request, {"trouble": "stopped"}))  # all that the server learns of it
        raise
    put = inbox.put_last if site.dismissed else inbox.put
    put(number, site.leaving(request, answer))


def attend(site: Site, inbox: Inbox, reaches_server: Callable[[], bool]) -> None:
    """Answer requests until the run has ended."""
    reached = said = time.monotonic()
    while not site.dismissed:
        if taken := inbox.take(5):
            respond(site, inbox, *taken)
            said = time.monotonic()
        now, there = time.monotonic(), taken or reaches_server()
        if there:
            reached = now
        elif site.ended.exists() and now - reached > GRACE:
            return
        if now - said > REMINDER or not (there or said > reached):
            say("the server is there, but asks nothing: it may wait for a site" if there else "waiting for the server")
            said = now


def command(args: argparse.Namespace, kit: Kit, folder: RunFolder) -> None:
    if folder.checkpoint.exists() or (folder.path / "result.json").exists():
        raise UserError(f"{folder.path} holds a server's run, or an ordinary one. Choose another --out.")
    with using_device(restored({name: value for name, value in vars(args).items() if name in OWN})) as device:
        site, inbox = Site(kit, vars(args), device), Inbox()
        if args.resume:
            site.ended.unlink(missing_ok=True)
        if site.ended.exists() and not kit.reaches_server():
            say(f"the run in {folder.path} has ended. Pass --resume to continue it, or a new --out for another.")
        else:
            say(site.what_leaves())
            for second in itertools.takewhile(lambda _: not kit.reaches_server(), itertools.count()):
                if second % REMINDER == 0:
                    say(f"waiting for the server at {kit.address}")
                time.sleep(1)
            flare.connect(kit, folder.path, inbox.handle)
            attend(site, inbox, lambda: flare.news(folder.path) or kit.reaches_server())
    print(f"the final model is {folder.path / 'model.pt'}")
