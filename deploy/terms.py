"""What a site agrees to run, and how it puts that to its operator. Only its own flags lift a refusal."""

from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves

from deploy.calls import OWN, UNSHARED, Message
from federated import Client, bytes_of
from fedstyle.errors import UserError, say, some
from fedstyle.methods.defaults import own_flags
from fedstyle.methods.registry import METHODS, method_checksum
from fedstyle.settings import GROUP_OF, Settings, as_flag, restored

Flags = dict[str, Any]  # of a site's own command line
ALWAYS_SHOWN = ("rounds", "iters", "epochs", "batch_size", "clients", "per_round", "with_test", "seed")
STATISTICS = {
    ".running_": "BatchNorm statistics, the means and variances of its images' features",
    ".num_batches_tracked": "counts of steps",
    ".instance_norms.": "sums of its images' styles",
    ".whitening.": "its mean feature, and a sketch of how features vary within a person",
}


def without_folders(value: Any) -> Any:
    """A method's own flag as the parties compare it. Its text may name files, which each keeps where it likes."""
    if isinstance(value, list | tuple):
        return tuple(map(without_folders, value))
    return Path(value).name if isinstance(value, str) else value


def contents_of(client: Client) -> str:
    """What its uploads hold, in words."""
    weights = {key for key, _ in client.model.named_parameters("model")}
    upload = {key: value for key, value in client.state_dict().items() if client.uploads(key)}
    kinds = []
    for key in upload:
        known = ["trained weights"] if key in weights else [words for part, words in STATISTICS.items() if part in key]
        kinds += known or [f"the values named {key.removeprefix('model.').rstrip('.0123456789')}"]
    return f"{bytes_of(upload) / 1e6:,.1f} MB of " + "; ".join(list(dict.fromkeys(kinds))[:12])


def method_of(request: Message, flags: Flags) -> tuple[str, type[Client]]:
    theirs, mine = request["method"], flags.get("method")
    if request["method_checksum"] is not None:
        if not mine or method_checksum(mine) != request["method_checksum"]:
            raise UserError(
                f"the run's method is a file, {theirs!r}, and a site runs no code from the server. Get the same "
                "file, read it, and pass it with --method."
            )
    elif theirs not in METHODS or mine not in (None, theirs):
        raise UserError(f"the run's method is {theirs!r}, and this site has {mine or 'none of that name'}")
    return mine or theirs, flags["method_class"] or METHODS[theirs]


def settings_of(request: Message, given: Flags, name: str, method: type[Client]) -> Settings:
    declared, values = own_flags(method), dict(request["settings"])
    if values.keys() != (GROUP_OF.keys() - UNSHARED) | declared.keys():
        raise UserError("the server has another version of fedstyle. Install the one that it has.")
    for flag, keywords in declared.items():
        theirs, choices = values[flag], keywords.get("choices", ())
        if flag in given or any(isinstance(item, str) and item not in choices for item in tree_leaves(theirs)):
            values[flag] = given.get(flag, keywords.get("default"))
            if without_folders(values[flag]) != without_folders(theirs):
                raise UserError(
                    f"the run has {as_flag(flag)} {theirs!r}. Pass the same here: a site takes no text, which "
                    "might name a file, from the server."
                )
    own = {flag: value for flag, value in given.items() if flag in OWN}
    return restored(values | own | {"sources": request["founders"], "method": name, "weights": "none"})


def check_sum(sites: int, flags: Flags) -> None:
    if sites < flags["min_sites"]:
        raise UserError(f"the run would average as few as {sites} sites. Pass --min-sites {sites} to agree.")


def check_terms(request: Message, flags: Flags, s: Settings) -> None:
    usual = vars(Settings())
    shown = [name for name in request["settings"] if name in ALWAYS_SHOWN or getattr(s, name) != usual.get(name)]
    words = " ".join(f"{as_flag(name)} {getattr(s, name)}" for name in shown)
    say(f"asked to run {s.method} with {some(request['sites'], 20)}: {words}")
    if request["plain"] and not flags["allow_plain"]:
        raise UserError("the run is --plain: the server would see this site's upload. Pass --allow-plain to agree.")
    if s.with_test and not flags["allow_test"]:
        raise UserError("the run would train on this site's test images. Pass --allow-test to agree.")
    check_sum(min(len(request["sites"]), s.per_round if s.per_round < s.clients else len(request["sites"])), flags)
    if flags.get("task", s.task) != s.task:
        raise UserError(f"the run is for {s.task}, and this site has --task {flags['task']}")
