"""Pretrained weights: from torchvision, a file or Hugging Face, into the backbone. A misfit is always an error."""

import importlib
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from augment import MEAN, STD
from errors import UserError, some
from reid_model import Extractor, Spec

State = dict[str, Tensor]
TORCHVISION = {"resnet50": "ResNet50_Weights", "resnet18": "ResNet18_Weights", "vit": "ViT_B_16_Weights"}
ON_HUB = {
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet18": "timm/resnet18.a1_in1k",
    "vit": "google/vit-base-patch16-224",
}
SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".tar")


def pretrained_extractor(spec: Spec, source: str) -> Extractor:
    """`source` is the value of `--weights`."""
    if source.lower() == "none":
        return Extractor(spec)
    state = read_weights(source, spec.backbone)
    if spec.backbone == "vit" and "embeddings.cls_token" in state:
        state, spec = from_transformers(state), replace(spec, vit_eps=1e-12)
    extractor = Extractor(spec)
    load_backbone(extractor, state, source)
    return extractor


def cure(backbone: str) -> str:
    hub = f"a Hugging Face name such as {ON_HUB[backbone]}, " if backbone in ON_HUB else ""
    return f"Give --weights a .pth or .safetensors file of a {backbone}, {hub}or 'none' to train from scratch."


def optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError("these weights need the hub extra: pip install huggingface_hub safetensors") from error


def read_weights(source: str, backbone: str) -> State:
    path = Path(source).expanduser()
    if source == "imagenet" and backbone not in TORCHVISION:
        raise UserError(f"there are no ImageNet weights for {backbone}. {cure(backbone)}")
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith(SUFFIXES)
    if not (source == "imagenet" or on_hub or path.is_file()):
        raise UserError(f"--weights {source}: no such file. {cure(backbone)}")
    try:
        if source == "imagenet":
            from torchvision.models import get_weight

            weights = get_weight(f"{TORCHVISION[backbone]}.IMAGENET1K_V1")
            return weights.get_state_dict(check_hash=True, weights_only=True)
        if not path.is_file():
            path = Path(optional("huggingface_hub").hf_hub_download(source, "model.safetensors"))
        if path.suffix == ".safetensors":
            state = optional("safetensors.torch").load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state.get("model", state.get("state", state)))
        return {re.sub(r"^(module\.|vit\.|extractor\.stages\.\d\.)+", "", key): value for key, value in state.items()}
    except UserError:
        raise
    except Exception as error:  # network, hub and unpickling errors share no base class
        problem = "read as plain tensors" if path.is_file() else "downloaded"
        raise UserError(
            f"the weights {source} could not be {problem} ({type(error).__name__}). {cure(backbone)}"
        ) from error


def load_backbone(extractor: Extractor, state: State, source: str) -> None:
    backbone = extractor.spec.backbone
    if backbone == "vit":
        state = {torchvision_vit_name(key): value for key, value in state.items()}
        if (positions := state.get("patches.pos_embedding")) is not None:
            state["patches.pos_embedding"] = fit_positions(positions, extractor.stages[0].patches.grid)  # type: ignore[union-attr, arg-type]
    wanted = {key: value for stage in extractor.stages for key, value in stage.state_dict().items()}
    counters = [key for key in wanted if key.endswith("num_batches_tracked")]  # older files lack them
    wrong = [
        key for key in wanted if key not in counters and getattr(state.get(key), "shape", None) != wanted[key].shape
    ]
    # A deeper network holds every layer of a shallower one, so extra layers are a misfit too.
    wrong += [key for key in state if key not in wanted and re.match(r"layer\d|encoder_layer", key)]
    if wrong:
        raise UserError(f"the weights {source} do not fit --backbone {backbone}, at {some(wrong, 3)}. {cure(backbone)}")
    for key in wanted.keys() - counters:
        wanted[key].copy_(state[key])


def torchvision_vit_name(key: str) -> str:
    key = re.sub(r"^encoder\.(layers\.)?", "", key).replace("mlp.linear_1", "mlp.0").replace("mlp.linear_2", "mlp.3")
    return re.sub(r"^(conv_proj|class_token|pos_embedding)", r"patches.\1", key)


def fit_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """ViT-B/16's 14x14 position embeddings, interpolated to another grid of patches."""
    if positions.shape[1] != 1 + 14 * 14:
        return positions
    square = positions[:, 1:].unflatten(1, (14, 14)).permute(0, 3, 1, 2).float()
    return torch.cat([positions[:, :1], F.interpolate(square, grid, mode="bilinear").flatten(2).transpose(1, 2)], 1)


def from_transformers(state: State) -> State:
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
            converted[re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], key)] = value
    # These weights expect pixels scaled to [-1, 1]. The patch projection absorbs the change to ImageNet's scaling.
    mean, std = torch.tensor(MEAN).view(3, 1, 1), torch.tensor(STD).view(3, 1, 1)
    weight = converted["conv_proj.weight"]
    converted["conv_proj.bias"] = converted["conv_proj.bias"] + (weight * (2 * mean - 1)).sum((1, 2, 3))
    converted["conv_proj.weight"] = weight * 2 * std
    return converted
