"""The networks: a feature extractor in four stages, a classifier on top of it, and a trained model to use.

model = load_model("runs/demo/model.pt")
features = model.embed(["a.jpg", "b.jpg"])  # [2, D]; compare them by Euclidean distance
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import backbones
from attention import Highlighter
from augment import to_input
from checkpoint import load_file, save_file
from errors import UserError
from images import Images, Source, ahead
from losses import local_loss
from snr import SNR, causality_loss
from stm import channel_statistics

Restyle = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]  # (maps, labels, stage) -> (maps, labels)
CAUSALITY_WEIGHT = 0.01


@dataclass(frozen=True)
class Spec:
    """All that is needed to build an extractor again. `model.pt` stores it, so a new field needs a default."""

    backbone: str = "resnet50"
    size: tuple[int, int] = (256, 128)
    task: str = "reid"
    highlighter: bool = False
    snr: bool = False
    input_norm: bool = False
    stripes: int = 1
    cosine: bool = False
    flip_test: bool = False
    vit_stride: int = 12
    vit_eps: float = 1e-6


class Output(NamedTuple):
    features: Tensor  # [B, D]
    logits: Tensor  # [B, classes]
    labels: Tensor | None  # [B]; B grows when a style step oversamples
    snr_pools: Sequence[Tensor] = ()


class Extractor(nn.Module):
    """theta: normalised images [B, 3, H, W] to features [B, D]. Only the four stages run under autocast."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        if spec.backbone == "vit":
            stages, self.channels = backbones.vit(spec.size, spec.vit_stride, spec.vit_eps)
        elif spec.backbone.startswith("resnet"):
            stages, self.channels = backbones.resnet(spec.backbone, last_stride=1 if spec.task == "reid" else 2)
        else:
            stages, self.channels = {"tiny": backbones.tiny, "convnet": backbones.convnet}[spec.backbone]()
        self.spec, self.bf16 = spec, False
        self.dim = self.channels[3] * spec.stripes * (2 if spec.highlighter else 1)
        self.stages = nn.ModuleList(stages)
        self.snr = nn.ModuleList(SNR(channels) for channels in self.channels[:3] if spec.snr)
        self.highlighter = Highlighter(self.channels[3]) if spec.highlighter else None
        self.neck = nn.BatchNorm1d(self.dim, affine=False) if spec.task == "reid" else nn.Identity()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def trunk(
        self, x: Tensor, labels: Tensor | None = None, restyle: Restyle | None = None, stages: int = 4
    ) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """The feature maps after `stages` stages, their labels, and the pools of any SNR blocks."""
        if self.spec.input_norm:
            mu, sigma = channel_statistics(x)
            x = (x - mu) / (sigma + 1e-3)
        x, snr_pools = x.contiguous(memory_format=torch.channels_last), []
        for number, stage in zip(range(1, stages + 1), self.stages, strict=False):
            with torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, self.bf16, cache_enabled=False):
                x = stage(x)
            if number <= len(self.snr):
                x, pools = self.snr[number - 1](x)
                snr_pools.append(pools)
            if number < 4 and restyle is not None and labels is not None:
                x, labels = restyle(x, labels, number)
        return x.float() if self.bf16 else x, labels, snr_pools

    def maps(self, x: Tensor, stages: int = 4) -> Tensor:
        return self.trunk(x, stages=stages)[0]

    def pool(self, maps: Tensor) -> Tensor:
        """The average of each horizontal stripe: [B, C, H, W] -> [B, stripes * C]."""
        rows = F.avg_pool2d(maps, (1, maps.shape[3]))  # unlike mean(), it hands back a channels-last gradient
        return torch.cat([stripe.mean((2, 3)) for stripe in rows.tensor_split(self.spec.stripes, 2)], 1)

    def head(self, maps: Tensor, labels: Tensor | None = None) -> Tensor:
        pooled = self.pool(maps)
        if self.highlighter is not None:
            pooled = torch.cat([pooled, self.pool(self.highlighter.highlight(maps, labels))], 1)
        return self.neck(pooled)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.maps(x))


class Model(nn.Module):
    """f = {theta, psi}: an extractor and a classifier."""

    def __init__(self, extractor: Extractor, classes: int, margin: float = 0.5) -> None:
        super().__init__()
        self.extractor, self.margin = extractor, margin
        self.classifier = nn.Linear(extractor.dim, classes, bias=extractor.spec.task != "reid")
        self.snr_classifiers = nn.ModuleList(nn.Linear(c, classes) for c in extractor.channels[: len(extractor.snr)])

    def forward(self, x: Tensor, labels: Tensor | None = None, restyle: Restyle | None = None) -> Output:
        maps, labels, snr_pools = self.extractor.trunk(x, labels, restyle)
        features = self.extractor.head(maps, labels)
        return Output(features, self.classifier(features), labels, snr_pools)

    def loss(self, output: Output) -> Tensor:
        """L_loc: Eq. 7 for re-ID, cross-entropy for classification."""
        assert output.labels is not None, "the forward pass was given no labels"
        if self.extractor.spec.task == "reid":
            loss = local_loss(output.features, output.logits, output.labels, self.margin)
        else:
            loss = F.cross_entropy(output.logits, output.labels)
        for classifier, pools in zip(self.snr_classifiers, output.snr_pools, strict=False):
            loss = loss + CAUSALITY_WEIGHT * causality_loss(classifier(pools))
        return loss


class TrainedModel(nn.Module):
    """The server's model, as it is scored and saved. Only a classification model has classes and a classifier."""

    def __init__(self, extractor: Extractor, classes: Sequence[str] = ()) -> None:
        super().__init__()
        self.extractor, self.spec, self.classes = extractor, extractor.spec, list(classes)
        self.classifier = nn.Linear(extractor.dim, len(classes)) if classes else None
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        """The features of images that are already resized and ImageNet-normalised."""
        features = self.extractor(x)
        if self.spec.flip_test:
            features = (features + self.extractor(x.flip(3))) / 2
        return F.normalize(features) if self.spec.cosine and self.spec.task == "reid" else features

    @torch.no_grad()
    def embed(self, images: Images | Iterable[Source], batch_size: int = 64) -> Tensor:
        """The features [N, D] of image files or PIL images, on the model's device."""
        if isinstance(images, str | os.PathLike | Image.Image):
            images = [images]
        store = images if isinstance(images, Images) else Images(list(images), self.spec.size)
        features = next(self.parameters()).new_empty(len(store), self.extractor.dim)
        chunks = [range(i, min(i + batch_size, len(store))) for i in range(0, len(store), batch_size)]
        for chunk, pixels in zip(chunks, ahead(store.read, chunks, store.workers), strict=True):
            features[chunk.start : chunk.stop] = self(to_input(pixels.to(features.device)))
        return features

    @torch.no_grad()
    def classify(self, images: Images | Iterable[Source], batch_size: int = 64) -> list[str]:
        """The class name of each image."""
        if self.classifier is None:
            raise UserError("a re-ID model has no classes; compare the features from embed() instead")
        return [self.classes[i] for i in self.classifier(self.embed(images, batch_size)).argmax(1).tolist()]


def save_model(model: TrainedModel, path: Path) -> None:
    state = {key: value.cpu() for key, value in model.state_dict().items()}
    save_file(path, "model", {"spec": asdict(model.spec), "classes": model.classes, "state": state})


def load_model(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> TrainedModel:
    """Open a run's `model.pt`, in eval mode. No code from the file is run."""
    saved = load_file(Path(path), "model")
    try:
        model = TrainedModel(Extractor(Spec(**saved["spec"])), saved["classes"])
        model.load_state_dict(saved["state"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"{path} is damaged: its weights do not fit the network it describes. Copy it again."
        ) from error
    return model.to(device)
