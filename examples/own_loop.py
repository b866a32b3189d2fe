"""DACS and StableFDG, federated, on a network and DataLoaders of your own: python examples/own_loop.py

Copied elsewhere, it needs stm, losses, federated, dacs, style, attention, stablefdg and evaluate beside it.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

sys.path.append(str(Path(__file__).resolve().parent.parent))  # the checkout; a copy has no need of this line

from attention import Highlighter
from dacs import DACS, DACSConfig
from evaluate import accuracy
from federated import Federation, LoaderSite
from losses import Output
from stablefdg import StableFDG, StableFDGConfig


class Net(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        blocks = (nn.Sequential(nn.Conv2d(c, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU()) for c in (3, 16))
        self.stages, self.highlighter = nn.ModuleList(blocks), Highlighter(16)  # DACS could pool plainly
        self.classifier = nn.Linear(32, classes)  # with task="reid", this layer stays with its client

    def forward(self, x: Tensor, labels: Tensor | None = None, restyle: Any = None) -> Output:
        x = self.stages[0](x)
        if restyle is not None:  # only StableFDG passes one. It may lengthen the batch
            x, labels = restyle(x, labels, 1)
        features = self.highlighter(self.stages[1](x), labels)
        return Output(features, self.classifier(features), labels)

    def loss(self, output: Any) -> Tensor:  # for re-ID, losses.local_loss
        return nn.functional.cross_entropy(output.logits, output.labels)


def domain(tint: float) -> TensorDataset:
    """Stands for your data: noisy horizontal or vertical stripes, in a site's own colour."""
    labels, stripes = torch.arange(64) % 2, (torch.arange(8.0) % 2).expand(3, 8, 8)
    images = torch.stack([stripes, stripes.mT])[labels] + 0.3 * torch.randn(64, 3, 8, 8)
    return TensorDataset(images + tint * torch.tensor([1.0, 0.0, -1.0])[:, None, None], labels)


def train(method: Any, config: Any, loaders: list[DataLoader], model: nn.Module) -> nn.Module:
    sites: Any = {i: LoaderSite(f"site {i}", loader, classes=2) for i, loader in enumerate(loaders)}
    federation = Federation(config, sites, lambda site, turn: method(copy.deepcopy(model), config, turn))
    for number, losses in enumerate(federation.rounds(), 1):
        print(f"round {number}:", ", ".join(f"{site} {means['loss']:.2f}" for site, means in losses.items()))
    model.load_state_dict({key.removeprefix("model."): value for key, value in federation.state.items()})
    return model.eval()


if __name__ == "__main__":
    torch.manual_seed(0)
    loaders = [DataLoader(domain(tint), batch_size=16, shuffle=True) for tint in (-0.3, 0.0, 0.2)]
    images, labels = domain(0.3).tensors  # a site that nobody trains on
    common: Any = dict(task="classification", rounds=6, lr=0.05)
    for method, config in ((DACS, DACSConfig(size=(8, 8), **common)), (StableFDG, StableFDGConfig(**common))):
        predicted = train(method, config, loaders, Net(classes=2))(images).logits.argmax(1)
        print(f"{method.__name__}: accuracy {100 * accuracy(predicted, labels)[0]:.1f}")
