"""Pretrained weights: from torchvision, a file or Hugging Face, into the backbone. A misfit is always an error.

A file is read as named tensors, the network is found among them by its first layer, and its layers get our names.
"""

import importlib
import pickletools
import re
import sys
import tarfile
import zipfile
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from augment import MEAN, STD
from backbones import BACKBONES, backbone_of
from errors import UserError, some
from reid_model import Extractor, Spec

State = dict[str, Tensor]
SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".tar", ".ckpt")
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|vit|extractor|stages\.\d(?!\.layers\.))\.")
FIRST_LAYER = re.compile(
    r"(|.*?\.)(conv1|0|embedder\.embedder\.convolution|block1\.0"  # convolutional networks
    r"|(patches\.)?conv_proj|patch_embed\.proj|embeddings\.patch_embeddings\.projection)\.weight"  # ViT
)
MAIN_COPY = ("state_dict.", "model.", "state.", "")
SIDE_COPY = re.compile(r"(?<![a-z])(k|key|momentum|target|ema|student)(?![a-z])")


def pretrained_extractor(spec: Spec, source: str) -> Extractor:
    """`source` is the value of `--weights`."""
    if source.lower() == "none":
        return Extractor(spec)
    state = read_weights(source, spec.backbone)
    if "embeddings.cls_token" in state and not spec.vit_as_dacs:
        spec = replace(spec, vit_eps=1e-12)
    extractor = Extractor(spec)
    load_backbone(extractor, state, source)
    return extractor


def cure(backbone: str) -> str:
    on_hub = backbone_of(backbone).on_hub
    hub = f"a Hugging Face name such as {on_hub}, " if on_hub else ""
    return f"Give --weights a .pth or .safetensors file of a {backbone}, {hub}or 'none' to train from scratch."


def optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError("these weights need the hub extra: pip install huggingface_hub safetensors") from error


def read_weights(source: str, backbone: str) -> State:
    """The tensors of the network in `source`, under the names that it has for its own layers."""
    path = Path(source).expanduser()
    if (path / "model.safetensors").is_file():
        path /= "model.safetensors"
    if source == "imagenet" and not backbone_of(backbone).imagenet:
        raise UserError(f"there are no ImageNet weights for {backbone}. {cure(backbone)}")
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith(SUFFIXES)
    if not (source == "imagenet" or on_hub or path.is_file()):
        raise UserError(f"--weights {source}: no such file. {cure(backbone)}")
    try:
        if source == "imagenet":
            return _imagenet_weights(str(backbone_of(backbone).imagenet))
        if not path.is_file():
            path = Path(optional("huggingface_hub").hf_hub_download(source, "model.safetensors"))
        content = optional("safetensors.torch").load_file(path) if path.suffix == ".safetensors" else unpickle(path)
        _note_what_stays_behind(content, source)
        return network_in(tensors_in(content), source)
    except UserError:
        raise
    except Exception as error:  # network, hub and unpickling errors share no base class
        problem = "read as plain tensors" if path.is_file() else "downloaded"
        raise UserError(
            f"the weights {source} could not be {problem} ({type(error).__name__}). {cure(backbone)}"
        ) from error


def _imagenet_weights(name: str) -> State:
    from torchvision.models import get_weight

    if name.startswith("https://"):
        return torch.hub.load_state_dict_from_url(name, map_location="cpu", check_hash=True, weights_only=True)
    return get_weight(f"{name}.IMAGENET1K_V1").get_state_dict(check_hash=True, weights_only=True)


def _note_what_stays_behind(content: Any, source: str) -> None:
    """Of a run's own file: the trained parts of its extractor that are not the backbone."""
    if not (isinstance(content, dict) and str(content.get("format")).startswith("fedstyle")):
        return
    keys = content.get("state") or content.get("server") or {}
    parts = {key.partition("extractor.")[2].partition(".")[0] for key in keys} - {"", "stages"}
    if parts:
        names = ", ".join(sorted(part.replace("_", " ") for part in parts))
        print(
            f"note: --weights takes only the backbone of {source}, and leaves its {names}, so the run starts from "
            "another model. To score that model itself, use --evaluate.",
            file=sys.stderr,
        )


class _Ignored:
    """Stands in for a numpy value."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Record:
    """Stands in for any other class or function: whatever a file would have built or called is an empty dict."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def unpickle(path: Path) -> object:
    """torch's safe loader, with an inert stand-in for each class or function that it would refuse."""
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    elif tarfile.is_tarfile(path):
        raise UserError(
            f"{path} is a tar archive, as torchvision's oldest files are, and can't be loaded safely. "
            "--weights imagenet gets torchvision's weights in a newer file. If it is another archive, unpack it."
        )
    else:  # before torch 1.6: three pickles of header, then the content's
        with path.open("rb") as file:
            steps = [step for _ in range(4) for step in pickletools.genops(file)]
        found = (str(name) for code, name, _ in steps if code.name == "GLOBAL")
        names = [name.replace(" ", ".").replace("__builtin__", "builtins") for name in found]
    with torch.serialization.safe_globals([(_Ignored if n.startswith("numpy") else _Record, n) for n in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def tensors_in(content: object, prefix: str = "") -> State:
    """Every tensor in nested dicts, lists and pickled modules, named by its path less the wrappers' names."""
    if isinstance(content, Tensor):
        return {WRAPPERS.sub("", prefix[:-1]): content.detach()}
    if hasattr(content, "_modules"):
        content = {k: v for part in ("_parameters", "_buffers", "_modules") for k, v in vars(content)[part].items()}
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    parts = content.items() if isinstance(content, dict) else ()
    return {name: tensor for key, part in parts for name, tensor in tensors_in(part, f"{prefix}{key}.").items()}


def under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def network_in(tensors: State, source: str) -> State:
    """A network is whatever shares a prefix with a first layer, which is a convolution of three channels."""
    firsts = {}
    for key, value in tensors.items():
        match = FIRST_LAYER.fullmatch(key)
        if match and value.ndim == 4 and value.shape[1] == 3 and (value.shape[2] >= 7 or match[2] == "block1.0"):
            firsts[match[1]] = value
    if not firsts:
        return tensors
    best = [p for p in MAIN_COPY if p in firsts][:1] or [p for p in firsts if not SIDE_COPY.search(p)] or list(firsts)
    state = under(best[0], tensors)
    for other in (under(prefix, tensors) for prefix in best[1:]):
        if not all(torch.equal(state[key], other[key]) for key in state.keys() & other.keys()):
            raise UserError(
                f"the weights {source} hold different networks, under {some(p[:-1] for p in best)}. "
                "Save the state dict of the one you want in a file of its own, and give --weights that."
            )
    if others := [prefix[:-1] or "the top" for prefix in firsts if prefix not in best]:
        print(f"note: {source}: took the network at {best[0][:-1] or 'the top'}, not {some(others)}", file=sys.stderr)
    if best[0].endswith("base.") and "blocks.11.norm1.weight" in state:
        # With its jigsaw module, TransReID trains and uses b1 in place of the last block and the norm.
        for key, value in under(best[0].removesuffix("base.") + "b1.", tensors).items():
            state[("blocks.11" if key[0] == "0" else "norm") + key[1:]] = value
    return state


def load_backbone(extractor: Extractor, state: State, source: str) -> None:
    backbone, theirs = extractor.spec.backbone, list(state)
    try:
        state = as_vit(state, extractor, source) if backbone_of(backbone).family == "vit" else as_resnet(state)
    except (KeyError, IndexError, RuntimeError):  # too incomplete to convert, so it is refused below
        state = {}
    wanted = {key: value for stage in extractor.stages for key, value in stage.state_dict().items()}
    needed = [key for key in wanted if not key.endswith("num_batches_tracked")]  # older files lack the counters
    wrong = [key for key in needed if getattr(state.get(key), "shape", None) != wanted[key].shape]
    # A deeper network holds every layer of a shallower one, so extra layers in our stages are a misfit too.
    # NL_2 is a list of non-local blocks that re-ID toolkits run inside layer2.
    numbers = "".join({key[5] for key in wanted if re.match(r"layer\d", key)}) or "1-4"
    wrong += [key for key in state if key not in wanted and re.match(rf"(layer|NL_)[{numbers}]|encoder_layer", key)]
    if wrong:
        advice = cure(backbone)
        if wrong == ["patches.pos_embedding"]:
            advice = "Pass the --size that they were trained with. Their patch stride must be 12, as ours is."
        elif (gone := re.match(r"layer([2-4])", wrong[0])) and all(key < gone[0] for key in state if key in wanted):
            advice = f"They end early: pass --last-stage {int(gone[1]) - 1}."
        raise UserError(
            f"the weights {source} do not fit --backbone {backbone}, at {some(wrong, 3)}. "
            f"The file has {some(theirs, 3) or 'no tensors'}. {advice}"
        )
    if broken := [key for key in needed if not state[key].isfinite().all()]:
        raise UserError(f"the weights {source} are not finite, at {some(broken, 3)}. {cure(backbone)}")
    for key in needed:
        wanted[key].copy_(state[key])


def replaced(key: str, names: dict[str, str]) -> str:
    return re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], key)


def as_resnet(state: State) -> State:
    """Under torchvision's names, from those of the transformers library or from places in a Sequential."""
    if "embedder.embedder.convolution.weight" in state:
        names = {f"encoder.stages.{i}.layers": f"layer{i + 1}" for i in range(4)}
        for theirs, ours, place in (("convolution", "conv", 0), ("normalization", "bn", 1)):
            names |= {f"embedder.embedder.{theirs}": f"{ours}1", f"shortcut.{theirs}": f"downsample.{place}"}
            names |= {f"layer.{i}.{theirs}": f"{ours}{i + 1}" for i in range(3)}
        return {replaced(key, names): value for key, value in state.items()}
    if "0.weight" in state and "conv1.weight" not in state:
        places = sorted({int(top) for key in state if (top := key.partition(".")[0]).isdigit()})
        layers = zip(places, ("conv1", "bn1", "layer1", "layer2", "layer3", "layer4"), strict=False)
        return {f"{name}.{key}": value for place, name in layers for key, value in under(f"{place}.", state).items()}
    return state


def as_vit(state: State, extractor: Extractor, source: str) -> State:
    """Under our names, from torchvision's, timm's or those of the transformers library, for our grid of patches."""
    as_dacs = extractor.spec.vit_as_dacs
    if "embeddings.cls_token" in state:
        state = from_transformers(state, rescale=not as_dacs)
    elif "cls_token" in state:
        state = from_timm(state)
        if not as_dacs:
            print(f"note: {source} does not say how it scales pixels; ImageNet's scaling is assumed", file=sys.stderr)
    state = {torchvision_vit_name(key): value for key, value in state.items()}
    fit = stretch_positions if as_dacs else fit_positions
    grid: Any = extractor.stages[0].patches.grid  # type: ignore[union-attr]
    return state | {"patches.pos_embedding": fit(state["patches.pos_embedding"], grid)}


def torchvision_vit_name(key: str) -> str:
    key = re.sub(r"^encoder\.(layers\.)?", "", key).replace("mlp.linear_1", "mlp.0").replace("mlp.linear_2", "mlp.3")
    return re.sub(r"^(conv_proj|class_token|pos_embedding)", r"patches.\1", key)


def fit_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """ViT-B/16's position embeddings for 224 or 384 pixels square, interpolated to another grid of patches."""
    if (side := {1 + 14 * 14: 14, 1 + 24 * 24: 24}.get(positions.shape[1])) is None:
        return positions
    square = positions[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2).float()
    return torch.cat([positions[:, :1], F.interpolate(square, grid, mode="bilinear").flatten(2).transpose(1, 2)], 1)


def stretch_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """As DACS's authors fit them: interpolated as one sequence, whatever its rows and columns were."""
    size = (grid[0] * grid[1], positions.shape[2])
    return torch.cat([positions[:, :1], F.interpolate(positions[None, :, 1:].float(), size, mode="bilinear")[0]], 1)


def from_timm(state: State) -> State:
    """A ViT saved by timm, or by code that began as timm's (DINO, MAE, TransReID), under torchvision's names."""
    names = {
        "cls_token": "class_token",
        "pos_embed": "pos_embedding",
        "patch_embed.proj": "conv_proj",
        "blocks.": "encoder_layer_",
        "norm1": "ln_1",
        "norm2": "ln_2",
        "norm": "ln",
        "attn.qkv.": "self_attention.in_proj_",
        "attn.proj": "self_attention.out_proj",
        "mlp.fc1": "mlp.0",
        "mlp.fc2": "mlp.3",
    }
    return {replaced(key, names): value for key, value in state.items()}


def from_transformers(state: State, rescale: bool = True) -> State:
    """A ViT saved by the transformers library, under torchvision's names."""
    names = {
        "embeddings.cls_token": "class_token",
        "embeddings.position_embeddings": "pos_embedding",
        "embeddings.patch_embeddings.projection": "conv_proj",
        "encoder.layer.": "encoder_layer_",
        "layernorm_before": "ln_1",
        "layernorm_after": "ln_2",
        "layernorm": "ln",
        "attention.output.dense": "self_attention.out_proj",
        "intermediate.dense": "mlp.0",
        "output.dense": "mlp.3",
        "attention.attention.query.": "self_attention.in_proj_",
    }
    converted = {}
    for key, value in state.items():
        if ".query." in key:
            value = torch.cat([state[key.replace("query", part)] for part in ("query", "key", "value")])
        if ".key." not in key and ".value." not in key:
            converted[replaced(key, names)] = value
    if not rescale:
        return converted
    # These weights expect pixels scaled to [-1, 1]. The patch projection absorbs the change to ImageNet's scaling.
    mean, std = torch.tensor(MEAN).view(3, 1, 1), torch.tensor(STD).view(3, 1, 1)
    weight = converted["conv_proj.weight"]
    converted["conv_proj.bias"] = converted["conv_proj.bias"] + (weight * (2 * mean - 1)).sum((1, 2, 3))
    converted["conv_proj.weight"] = weight * 2 * std
    return converted


# Released names that nothing here uses any more.
TORCHVISION = {name: row.imagenet for name, row in BACKBONES.items() if row.family in ("resnet", "vit")}
ON_HUB = {name: row.on_hub for name, row in BACKBONES.items() if row.on_hub}
