"""Every setting of a run, declared once with its flag's help, range and default; and the presets.

The defaults here are DACS's. A preset changes only defaults, so a flag always wins.
"""

import argparse
import math
from collections.abc import Callable, Container, Mapping
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import Any

from errors import UserError


def number(kind: type, low: float, high: float = math.inf, above: bool = False) -> Callable[[str], Any]:
    """An argparse type for a finite number from `low` (or from just `above` it) to `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (math.isfinite(value) and low <= value <= high) or (above and value == low):
            limit = f" and at most {high:g}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(
                f"{text} is out of range: it must be {'above' if above else 'at least'} {low:g}{limit}"
            )
        return value

    parse.__name__ = kind.__name__
    return parse


COUNT, WHOLE = number(int, 1), number(int, 0)
POSITIVE, WEIGHT, FRACTION = number(float, 0, above=True), number(float, 0), number(float, 0, 1)


class Targets(argparse.Action):
    """`--target A B C` sets `target` to A, and `more_targets` to the others."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.target, *more = dict.fromkeys(values)
        vars(namespace).pop("more_targets", None)
        if more:
            namespace.more_targets = more


def flag(group: str, default: Any, help: str, **options: Any) -> Any:
    return field(default=default, metadata={"group": group, "help": help, **options})


@dataclass(frozen=True)
class Settings:
    # fmt: off
    sources: tuple[str, ...] = flag("data", (), "domains to train on: M, MS, C2, C3, a folder under --data-dir, or a path", nargs="+", metavar="NAME")
    target: str | None = flag("data", None, "the unseen domain to score on, or several", metavar="NAME", nargs="+", action=Targets)
    holdout: str | None = flag("data", None, "leave this source out and score on it; the target is never opened", metavar="SOURCE")
    data_dir: str = flag("data", "data", "where data sets are looked for", metavar="DIR")
    task: str = flag("data", "reid", "what folders of images stand for", choices=("reid", "classification"), shown="from the layout")
    cuhk03: str | None = flag("data", None, "which CUHK03 to read", choices=("detected", "labeled", "classic"), shown="detected, or the only one there")
    any_camera: bool = flag("data", False, "count matches from the query's own camera, for single-camera data")
    skip_bad: bool = flag("data", False, "skip and count images that are unreadable or whose names can't be parsed")

    method: str = flag("model", "dacs", "dacs, stablefdg, dacs+stablefdg, fedstyle, fedstyle2, fedpav, fedavg, dacs-authors, fedpav-authors, stablefdg-authors, single, joint, fedprox, moon, scaffold, fedreid, fedbn, mixstyle, crossstyle, dsu, snr, dacs+snr, feddg, fedsr, or your own FILE.py[:Class]")
    backbone: str = flag("model", "resnet50", "the network", choices=("resnet50", "resnet18", "tiny", "convnet", "vit"))
    weights: str = flag("model", "imagenet", "imagenet (torchvision's V1), a .pth or .safetensors file, a Hugging Face name, or none", shown="imagenet; none for tiny and convnet")
    size: tuple[int, int] = flag("model", (256, 128), "image height and width", type=number(int, 16, 2048), nargs=2, metavar=("H", "W"))

    rounds: int = flag("training", 40, "rounds of averaging; 0 scores the starting model", type=WHOLE)
    iters: int | None = flag("training", 200, "steps per client and round", type=COUNT)
    epochs: int | None = flag("training", None, "local epochs per round, instead of --iters", type=COUNT)
    batch_size: int = flag("training", 64, "images per step", type=number(int, 2))
    instances: int = flag("training", 4, "images per identity in a re-ID batch", type=number(int, 2))
    lr: float = flag("training", 1e-3, "the learning rate", type=POSITIVE)
    milestones: tuple[int, ...] = flag("training", (20, 30), "the learning rate is halved after each of these rounds", type=COUNT, nargs="*", metavar="ROUND")
    momentum: float = flag("training", 0.9, "SGD's momentum", type=number(float, 0, 0.999))
    weight_decay: float = flag("training", 5e-4, "weight decay", type=WEIGHT)
    clip: float = flag("training", 0.0, "clip gradients to this norm; 0 does not clip", type=WEIGHT)
    margin: float = flag("training", 0.5, "the triplet loss's margin", type=WEIGHT)
    seed: int = flag("training", 1, "decides every random draw", type=number(int, 0, 2**32 - 1))

    clients: int = flag("clients", 0, "clients that the sources are split among", type=COUNT, shown="one per source")
    per_round: int = flag("clients", 0, "clients drawn each round", type=COUNT, shown="all")
    partition: str = flag("clients", "single", "each client holds one domain, or a Dirichlet mix of all", choices=("single", "multi"))
    dirichlet: float = flag("clients", 0.5, "the concentration of that mix", type=POSITIVE)

    flip: float = flag("augmentation", 0.5, "probability of mirroring", type=FRACTION)
    pad: int | None = flag("augmentation", None, "pad by this many pixels, then crop at random", type=number(int, 0, 256), shown="10 per 256 of height")
    pad_edge: bool = flag("augmentation", False, "pad by repeating the edge pixels, not with black")
    translate: float = flag("augmentation", 0.0, "probability of enlarging by an eighth and cropping", type=FRACTION)
    erase: float = flag("augmentation", 0.5, "probability of random erasing", type=FRACTION)
    jitter: float = flag("augmentation", 0.0, "how far saturation, brightness and gamma vary", type=number(float, 0, 0.9))

    lambda_div: float = flag("dacs", 1.0, "weight of the diversity loss; 0 is Table 2's AC", type=WEIGHT)
    lambda_au: float = flag("dacs", 5.0, "weight of the authenticity loss; 0 is Table 2's DC", type=WEIGHT)
    random_style: bool = flag("dacs", False, "Table 2's RS: both weights 0")
    distance: str = flag("dacs", "wasserstein", "the distance of Eq. 3, Table 3(a)", choices=("wasserstein", "jsd", "kl"))
    stm_level: str = flag("dacs", "spatial", "an STM value per pixel or per channel, Table 3(b)", choices=("spatial", "channel"))
    au_terms: str = flag("dacs", "both", "which halves of Eq. 6 to use, Table 3(c)", choices=("both", "first", "second"))

    shift: bool = flag("stablefdg", True, "style sharing and selective shifting")
    explore: bool = flag("stablefdg", True, "oversampling, exploration and mixing")
    attention: bool = flag("stablefdg", True, "the feature highlighter")
    alpha: float = flag("stablefdg", 3.0, "the exploration level", type=WEIGHT)
    oversample: int | None = flag("stablefdg", None, "feature maps appended to a batch", type=number(int, 0, 4096), shown="the batch size")

    style_stages: tuple[int, ...] = flag("model", (1, 2, 3), "where stablefdg, mixstyle and dsu change styles", type=int, choices=(1, 2, 3), nargs="+")

    prox_mu: float = flag("fedprox", 0.01, "weight of the proximal term", type=WEIGHT)
    moon_mu: float = flag("moon", 1.0, "weight of the contrastive term", type=WEIGHT)

    input_norm: bool = flag("ingredients", False, "normalise each image by its own channel statistics")
    stripes: int = flag("ingredients", 1, "pool this many horizontal stripes apart", type=COUNT)
    cosine: bool = flag("ingredients", False, "retrieve by cosine distance")
    flip_test: bool = flag("ingredients", False, "average an image's feature with its mirror image's")

    out: str | None = flag("machine", None, "the run's folder", metavar="DIR", shown="runs/METHOD-TARGET-seedSEED")
    device: str = flag("machine", "auto", "cpu, mps, cuda or cuda:N; auto tries cuda, mps, then cpu")
    precision: str = flag("machine", "auto", "on CUDA, auto is bf16 autocast, or fp16 with loss scaling on older cards; fp32 also turns TF32 off", choices=("auto", "bf16", "fp16", "fp32"))
    compile: bool = flag("machine", False, "use torch.compile, and CUDA graphs where shapes are fixed")
    threads: int | None = flag("machine", None, "CPU threads for torch", type=number(int, 1, 1024), shown="torch's choice")
    workers: int | None = flag("machine", None, "threads that decode images", type=number(int, 1, 256), shown="--threads, at most 16")
    cache_gb: float = flag("machine", 8.0, "memory for decoded images; the rest are streamed from disk", type=WEIGHT)
    rank_timeout: float = flag("machine", 60.0, "under torchrun, stop when a rank is silent for this many seconds", type=number(float, 2))
    deterministic: bool = flag("machine", False, "repeat a GPU run to the bit, at some cost in speed")

    # A field's place is its place among the constructor's arguments, so new ones go last.
    last_stage: int = flag("model", 4, "end a convolutional backbone after this stage", type=int, choices=(2, 3, 4))
    optimizer: str = flag("training", "sgd", "it starts afresh each turn; adamw has no use for --momentum", choices=("sgd", "adamw"))
    schedule: str = flag("training", "steps", "halve the rate at --milestones, or lower it by a cosine over --rounds", choices=("steps", "cosine"))
    warmup: int = flag("training", 0, "rounds over which the rate first rises", type=WHOLE, metavar="ROUNDS")
    label_smoothing: float = flag("training", 0.0, "of the cross-entropy", type=FRACTION)
    weighting: str = flag("clients", "images", "weight an upload by its client's images, equally, or by the root of its identities", choices=("images", "equal", "identities"))
    dirichlet_cap: bool = flag("clients", False, "in the Dirichlet mix, a client that holds an equal share gets no more")
    centre_crop: bool = flag("scoring", False, "resize a test image's shorter side and take the centre, instead of squashing it")
    more_targets: tuple[str, ...] = flag("scoring", (), "", hidden=True)  # set by --target
    eval_every: int = flag("scoring", 0, "also score after every N rounds, into metrics.jsonl; training is unchanged", type=WHOLE, metavar="N", shown="never")
    score_sources: bool = flag("scoring", False, "also score each source's own test split")
    camera_norm: bool = flag("scoring", False, "standardise features per camera; this uses the target's unlabelled images, and the score is marked so")
    prototypes: bool = flag("ingredients", False, "for re-ID, the loss is a cross-entropy to identity prototypes, with no classifier or triplets")
    mine: bool = flag("ingredients", False, "half of a batch's identities are near neighbours of the others; needs --prototypes")
    gem: float = flag("ingredients", 1.0, "pool by the generalised mean of this power; 1 is the average", type=number(float, 1, 8), metavar="P")
    freeze: int = flag("ingredients", 0, "keep this many of the first stages as they were pretrained", type=int, choices=(0, 1, 2, 3))
    instance_norm: bool = flag("ingredients", False, "give every image the training images' mean style, after stage 1 and in half of the channels after stage 2")
    neck: bool = flag("ingredients", True, "for re-ID, the pooled feature goes through a BatchNorm")
    whiten: bool = flag("ingredients", False, "for re-ID, distances count less what varies within an identity at the sources; training is unchanged")
    # fmt: on

    def steps(self, images: int) -> int:
        """In one turn of a client with this many images."""
        return self.iters or (self.epochs or 1) * max(images // self.batch_size, 1)

    @property
    def map_rows(self) -> int:
        """The height of the backbone's last feature map."""
        if self.backbone in ("vit", "convnet"):
            return 1 if self.backbone == "vit" else self.size[0] // 2**self.last_stage
        strides = (4, 8, 8) if self.backbone == "tiny" else (8, 16, 16 if self.task == "reid" else 32)
        return math.ceil(self.size[0] / strides[self.last_stage - 2])

    @property
    def scored_on(self) -> str | None:
        return self.holdout or self.target


GROUP_OF = {setting.name: setting.metadata["group"] for setting in fields(Settings)}
METHOD_GROUPS = ("dacs", "stablefdg", "fedprox", "moon")  # their flags matter to those methods alone
# What may differ when a run is resumed. The data is compared by its contents, so its names and place are free too.
FREE = {name for name, group in GROUP_OF.items() if group == "machine"} | {"sources", "target", "data_dir", "skip_bad"}
FREE |= {"more_targets", "eval_every", "score_sources", "camera_norm"}

CLASSIFICATION = dict(
    backbone="resnet18", size=(224, 224), batch_size=32, clients=30, per_round=10, rounds=50, iters=None, epochs=5,
    milestones=(), pad=0, translate=0.5, erase=0.0,
)  # fmt: skip
DIGITS = dict(backbone="convnet", size=(32, 32), lr=0.02, clip=2.5, flip=0.0, translate=0.0)
_FROM_SCRATCH = dict(backbone="tiny", batch_size=32, lr=0.05, clients=0, per_round=0, epochs=None)
_PRETRAINED = dict(backbone="resnet18", batch_size=32, clients=0, per_round=0, epochs=None)
PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("medium", "reid"): dict(
        _PRETRAINED, last_stage=3, size=(96, 48), lr=0.01, rounds=20, iters=15, milestones=(10, 15)
    ),
    ("medium", "classification"): dict(_PRETRAINED, size=(96, 96), lr=0.004, rounds=10, iters=8),
    ("small", "reid"): dict(_FROM_SCRATCH, size=(64, 32), rounds=20, iters=30, milestones=(10, 15)),
    ("small", "classification"): dict(
        _FROM_SCRATCH, size=(32, 32), lr=0.02, rounds=100, iters=10, milestones=(60, 80, 90)
    ),
    ("demo", "reid"): dict(_FROM_SCRATCH, size=(48, 24), lr=0.02, clip=5.0, rounds=20, iters=8, milestones=(15,)),
    ("demo", "classification"): dict(_FROM_SCRATCH, size=(32, 32), rounds=20, iters=10, milestones=(15,)),
}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given stays out of the parsed namespace, which is how presets know to fill it."""
    groups = {name: parser.add_argument_group(name) for name in dict.fromkeys(GROUP_OF.values())}

    def show(value: Any) -> str:
        words = {"True": "on", "False": "off", "None": "none", "()": "none"}
        return words.get(str(value)) or (" ".join(map(str, value)) if isinstance(value, tuple) else str(value))

    for setting in fields(Settings):
        options = dict(setting.metadata)
        if options.get("hidden"):
            continue
        default = options.pop("shown", show(setting.default))
        if setting.name in CLASSIFICATION:
            default += f"; for classification {show(CLASSIFICATION[setting.name])}"
        options["help"] += f" (default: {default})"
        if isinstance(setting.default, bool):
            options["action"] = argparse.BooleanOptionalAction
        groups[options.pop("group")].add_argument(as_flag(setting.name), default=argparse.SUPPRESS, **options)


def add_own_flags(parser: argparse.ArgumentParser, flags: Mapping[str, Mapping[str, Any]]) -> None:
    """A method's `flags`. One without a `type` takes its default's."""
    group = parser.add_argument_group("the method's own")
    for name, keywords in flags.items():
        options, default = dict[str, Any](keywords, default=argparse.SUPPRESS), keywords.get("default")
        options["help"] = f"{options.get('help', '')} (default: {default})".replace("%", "%%")
        if isinstance(default, bool):
            options["action"] = argparse.BooleanOptionalAction
        elif isinstance(default, int | float):
            options.setdefault("type", type(default))
        group.add_argument(as_flag(name), **options)


def restored(values: Mapping[str, Any]) -> Settings:
    """Settings from a dict, which may be a saved one. Names beyond the built-in ones are a method's own."""
    own = [(name, Any, field(default=None)) for name in values if name not in GROUP_OF]
    kind = make_dataclass("Settings", own, bases=(Settings,), frozen=True) if own else Settings
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})


def differences(old: Mapping[str, Any], new: Mapping[str, Any], also: Container[str] = ()) -> list[str]:
    """Of the settings that are not `FREE`, or are in `also`. One that `old` is too old to have counts as its default."""
    old = asdict(Settings()) | dict(old)
    return [
        f"{as_flag(name)} was {old.get(name)} and is {new[name]}"
        for name in new
        if (name not in FREE or name in also) and old.get(name) != new[name]
    ]


def resolve(
    given: dict[str, Any],
    preset: str | None = None,
    digits: bool = False,
    method_defaults: Callable[[Settings], dict[str, Any]] = lambda settings: {},
    own_flags: Mapping[str, Mapping[str, Any]] | None = None,
) -> Settings:
    """The papers' defaults for the task, then the preset's, then the method's, then the flags that were given."""
    task = given.get("task", "reid")
    values: dict[str, Any] = {} if task == "reid" else CLASSIFICATION | (DIGITS if digits else {})
    values |= PRESETS[preset, task] if preset else {}
    values |= {name: given.get(name, keywords.get("default")) for name, keywords in (own_flags or {}).items()}
    if given.get("backbone") == "vit":  # a ViT is not cut, whatever the preset does to a ResNet
        values["last_stage"] = 4
    network = {name: given[name] for name in ("backbone", "weights", "size", "last_stage") if name in given}
    values |= method_defaults(restored(values | network | {"task": task}))
    if given.get("iters") and given.get("epochs"):
        raise UserError("give --iters or --epochs, not both")
    values |= {"iters": None} if given.get("epochs") else {"epochs": None} if given.get("iters") else {}
    values = asdict(restored(values | given))
    if "weights" not in given and values["backbone"] in ("tiny", "convnet"):
        values["weights"] = "none"
    if values["random_style"]:
        if given.get("lambda_div") or given.get("lambda_au"):
            raise UserError("--random-style means that --lambda-div and --lambda-au are 0; drop one or the other")
        values |= {"lambda_div": 0.0, "lambda_au": 0.0}
    values["clients"] = values["clients"] or len(values["sources"])
    if "per_round" not in given:
        values["per_round"] = min(values["per_round"] or values["clients"], values["clients"])
    return validated(restored(values))


def validated(s: Settings) -> Settings:
    if s.per_round > s.clients:
        raise UserError(
            f"--per-round {s.per_round} is more than the {s.clients} clients. Lower it, or raise --clients."
        )
    if s.partition == "single" and s.clients < len(s.sources):
        raise UserError(f"--clients {s.clients} is fewer than the sources. Raise it, or use --partition multi.")
    if s.task == "reid" and (s.batch_size % s.instances or s.batch_size < 2 * s.instances):
        raise UserError(
            f"--batch-size {s.batch_size} must hold two or more identities of --instances {s.instances} images "
            f"each: try {max(s.batch_size // s.instances, 2) * s.instances}"
        )
    if s.last_stage < 4 and s.backbone == "vit":
        raise UserError("--last-stage is for convolutional backbones. Drop it with --backbone vit.")
    if s.task != "reid" and s.camera_norm:
        raise UserError("--camera-norm is for re-ID: a classification set has no cameras. Drop the flag.")
    if s.freeze >= s.last_stage:
        raise UserError(f"--freeze {s.freeze} leaves none of the {s.last_stage} stages to train. Lower it.")
    if s.instance_norm and s.backbone == "vit":
        raise UserError("--instance-norm is for convolutional backbones. Drop it with --backbone vit.")
    if s.prototypes and s.task != "reid":
        raise UserError(
            "--prototypes is for re-ID: they stay at their site, so they could not classify. Drop the flag."
        )
    if s.whiten and s.task != "reid":
        raise UserError("--whiten is for re-ID: a classifier compares no distances. Drop the flag.")
    if s.mine and not s.prototypes:
        raise UserError("--mine finds neighbours by their prototypes. Add --prototypes, or --no-mine.")
    if s.stripes > s.map_rows:
        raise UserError(f"--stripes {s.stripes}: {s.backbone}'s last feature map has {s.map_rows} rows at this --size")
    return s
