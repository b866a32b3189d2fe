"""The server's run: `run.fit`, with rounds whose clients are at the sites."""

import argparse
import contextlib
import json
import math
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from deploy import flare
from deploy.calls import TIMEOUT, UNSHARED, Caller, Message
from deploy.kits import Kit
from deploy.rounds import Roster, SiteRounds
from deploy.terms import without_folders
from federated import Client, Server
from fedstyle.errors import UserError, say, some
from fedstyle.images import natural
from fedstyle.methods.registry import find_method, method_checksum, name_of
from fedstyle.models.extractor import Extractor
from fedstyle.readers.domain import Domain
from fedstyle.settings import GROUP_OF, Settings, names_of, restored
from fedstyle.training.devices import using_device
from fedstyle.training.domains import open_domains
from fedstyle.training.flags import command_of, given_flags, saved_flags
from fedstyle.training.folder import RunFolder
from fedstyle.training.plan import Plan, are_digits, settings_of, source_names
from fedstyle.training.ranks import Link
from run import fit

_MODES = ("command", "kit", "min_sites", "timeout", "plain")  # what `serve` parses besides run.py's flags


def check_flags(args: argparse.Namespace, given: dict[str, Any], method: type[Client], kit: Kit) -> None:
    """What sites that keep their images, or mask their uploads, cannot do."""
    count = len(kit.sites) - len(kit.revoked)
    if args.timeout and not args.min_sites:
        raise UserError("--timeout needs --min-sites. Without that, the server waits for every site.")
    if args.min_sites and args.min_sites > count:
        raise UserError(f"--min-sites {args.min_sites} is more than the {count} sites. Lower it.")
    if given.get("keep_best") and args.min_sites not in (None, count):
        raise UserError("--keep-best compares means over all the sites, so none may be absent. Drop --min-sites.")
    if not method.federated:
        raise UserError(f"--method {given['method']} trains at one site, so there is nothing to serve. Use run.py.")
    if given.get("partition", "single") != "single":
        raise UserError(f"--partition {given['partition']} would mix the sites' images. Drop it.")
    for hook in () if args.plain else ("receive", "receive_from"):
        if getattr(method.server_class, hook) is not getattr(Server, hook):
            raise UserError(
                f"{method.server_class.__name__}.{hook} needs each site's own upload, and masking gives only their "
                "sum. Pass --plain, and --allow-plain at each site."
            )
    source_names(given | {"sources": kit.sites}, method)


def targets_of(given: dict[str, Any], task: str | None) -> list[Domain]:
    names = list(names_of(given.get("target")))
    return open_domains(given | {"task": task}, names, 0, {})[1] if names else []


def union_of_classes(caller: Caller, targets: list[Domain], task_was_given: bool) -> list[str]:
    at_target = sorted({sample.label for target in targets for sample in target.splits["test"]})
    answers = caller.ask_enough({"ask": "classes", "at_target": at_target, "task_was_given": task_was_given})
    classes = {label for answer in answers.values() for label in answer["classes"]}
    return sorted(classes, key=lambda label: (natural(label), label))


def new_roster(caller: Caller, given: dict[str, Any], out: Path) -> Roster:
    """Settle the task and the classes with the sites. Bare folders are people if any site or the target has people."""
    targets = targets_of(given, given.get("task"))
    certain = [target.task for target in targets if not target.task_is_a_guess]
    hellos = caller.ask_enough({"ask": "hello"}).values()
    theirs = "reid" if any(hello.get("task") == "reid" for hello in hellos) else "classification"
    task = given.get("task") or next(iter(certain), theirs)
    if task != "reid" and not (targets or "task" in given) and any(hello.get("guessed") for hello in hellos):
        raise UserError(
            "the sites have bare folders, whose names they would send as classes. Pass --task classification if they "
            "are classes, or --task reid if they are people."
        )
    classes = [] if task == "reid" else union_of_classes(caller, targets_of(given, task), "task" in given)
    digits = all(hello.get("digits") is True for hello in hellos)
    return Roster(out, secrets.randbits(48), list(caller.names), task, digits, classes)


def plan_of(
    given: dict[str, Any], preset: str | None, method: type[Client], roster: Roster, stored: Message | None
) -> Plan:
    """`plan.make_plan` for sources that are elsewhere. They stay those with which the run began."""
    if given.get("task", roster.task) != roster.task:
        raise UserError(f"the run in {roster.out} is for {roster.task}. Drop --task, or choose another --out.")
    chosen, targets = given.get("method", Settings.method), targets_of(given, roster.task)
    founders = stored["settings"]["sources"] if stored else roster.names
    found = {"sources": tuple(founders), "task": roster.task, "method": name_of(chosen)}
    s = settings_of(given | found, preset, roster.digits and are_digits(targets), method, stored)
    if not targets:
        say("note: there is no --target, so this run will not be scored at an unseen domain")
    return Plan(method, s, {}, targets, roster.classes, method_checksum(chosen), command_of(preset, given, stored))


def opening_of(plan: Plan, start: Extractor, roster: Roster, plain: bool) -> Message:
    """All that a site needs to build its clients. The starting weights are in it, so no site needs their file."""
    values = {name: value for name, value in vars(plan.settings).items() if name not in UNSHARED}
    return {
        "ask": "start",
        "run": roster.run,
        "plain": plain,
        "founders": plan.settings.sources,
        "classes": roster.classes,
        "method": Path(plan.settings.method).name,
        "method_checksum": plan.checksum,
        "settings": {name: value if name in GROUP_OF else without_folders(value) for name, value in values.items()},
        "spec": asdict(start.spec),
        "start": start.state_dict(),
    }


def finished(out: Path, command: dict[str, Any]) -> bool:
    """Whether this command has written its result already, so that only the model's delivery can be left."""

    def essence(of: dict[str, Any]) -> str:
        flags = {name: value for name, value in of["flags"].items() if GROUP_OF.get(name) != "machine"}
        return json.dumps([of["preset"], flags], sort_keys=True)

    result = out / "result.json"
    return result.exists() and essence(json.loads(result.read_bytes())["command"]) == essence(command)


def deliver(caller: Caller, roster: Roster) -> None:
    """No site is told to end before the server has noted that it has the model, or a restart would wait for it."""
    rounds = json.loads((roster.out / "result.json").read_bytes())["settings"]["rounds"]
    model = torch.frombuffer(bytearray((roster.out / "model.pt").read_bytes()), dtype=torch.uint8)
    due = [name for name in caller.names if roster.delivered.get(name) != rounds]
    served = list(caller.ask({name: {"ask": "finish", "model": model} for name in due}))
    roster.delivered |= dict.fromkeys(served, rounds)
    roster.save()
    caller.ask({name: {"ask": "end"} for name in served}, timeout=15)
    if missed := [name for name in due if name not in served]:
        say(f"note: the final model has not reached {some(missed)}. Run this command again when it can join.")
    else:
        say(f"every site has the final model, which is also {roster.out / 'model.pt'}")


def command(args: argparse.Namespace, kit: Kit, folder: RunFolder) -> None:
    """Train, or go on from wherever the folder stands, and hand the model to the sites."""
    preset, given = args.preset, {name: value for name, value in given_flags(args).items() if name not in _MODES}
    if args.resume and folder.holds_a_run():
        saved_preset, saved = saved_flags(folder)
        preset, given = preset or saved_preset, saved | given
    method = args.method_class or find_method(given.get("method", Settings.method))
    check_flags(args, given, method, kit)
    known = Roster.load(folder.path, kit.sites) if folder.holds_a_run() else None
    timeout = (args.timeout or TIMEOUT) if args.min_sites else math.inf
    caller = Caller(flare.listen(kit, folder.path), kit, known.names if known else kit.sites, args.min_sites, timeout)
    say(f"serving at {kit.address}, with {'plain' if args.plain else 'masked'} uploads")

    def rounds_at_sites(data: Any, new_client: Any, folder: Any, link: Any, progress: Any, start: Any) -> SiteRounds:
        opening = opening_of(plan, start, roster, args.plain)
        return SiteRounds(plan.settings, new_client, folder, caller, roster, opening)

    with contextlib.closing(caller), using_device(restored(given)) as device:
        roster = known or new_roster(caller, given, folder.path)
        plan = plan_of(given, preset, method, roster, folder.newest())
        if not finished(folder.path, plan.command):
            fit(plan, folder, device, Link(), rounds_at_sites)
            (folder.path / "sum.pt").unlink(missing_ok=True)
        deliver(caller, roster)
