"""Style-based learning of StableFDG (Park et al., NeurIPS 2023), steps 1-4: share, shift, oversample, explore.

A style is the channel-wise mean and standard deviation of a feature map. The steps work on styles, [B, 2, C];
the maps are then rewritten once, by AdaIN.

>>> import torch
>>> maps, labels = torch.randn(5, 8, 6, 4), torch.tensor([0, 0, 0, 1, 2])
>>> steps = StyleLearning(p=1.0)
>>> steps.received = summarise(style_of(torch.randn(20, 8, 6, 4)))  # another client's styles
>>> maps, labels = steps(maps, labels, stage=1)  # call it after stages 1, 2 and 3, in that order
>>> len(maps), labels.bincount().min().item()
(10, 3)
"""

from collections.abc import Container

import torch
from torch import Tensor, nn


def coin(p: float) -> bool:
    """True with probability p. It is tossed on the host, so the device is never waited for."""
    return bool(torch.rand((), device="cpu") < p)


def style_of(x: Tensor, eps: float = 1e-6) -> Tensor:
    """(mu, sigma) of each sample and channel, detached and in at least fp32: [B, C, H, W] -> [B, 2, C]."""
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    mu = x.mean((2, 3), keepdim=True)
    sigma = ((x - mu).square_().mean((2, 3)) + eps).sqrt()
    return torch.stack([mu.flatten(1), sigma], 1)


def adain(x: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Give maps whose styles are `old` the styles `new`."""
    scale = new[:, 1] / old[:, 1]
    offset = new[:, 0] - old[:, 0] * scale
    return (x * scale[..., None, None]).add_(offset[..., None, None]).to(x.dtype)


def summarise(styles: Tensor) -> dict[str, Tensor]:
    """Step 1: all that a client shares about its styles, four vectors of length C."""
    spread, mean = torch.std_mean(styles, 0, correction=0)
    return {"mu_mean": mean[0], "mu_std": spread[0], "sigma_mean": mean[1], "sigma_std": spread[1]}


def centres(styles: Tensor, k: int) -> Tensor:
    """A mask [B] of the k samples that k-means++ seeding picks."""
    points = styles.flatten(1)
    squared = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist").square()
    squared = squared.clamp(min=1e-12).fill_diagonal_(-1)  # [B, B]; a centre is never drawn again, a twin may be
    # The argmax of weight / Exp(1) is a draw in proportion to weight.
    races = torch.empty_like(squared[:k]).exponential_().clamp(min=1e-20)
    nearest = squared.index_select(0, races[0].argmin(0, keepdim=True))[0]
    for race in races[1:]:
        pick = (nearest / race).argmax(0, keepdim=True)
        nearest = torch.minimum(nearest, squared.index_select(0, pick)[0])
    return nearest < 0


def shift(styles: Tensor, summary: dict[str, Tensor]) -> Tensor:
    """Step 2: half of the batch (rounded up) keeps its styles; the rest draw theirs from `summary`."""
    noise = torch.randn_like(styles)
    mu = summary["mu_mean"] + summary["mu_std"] * noise[:, 0]
    sigma = (summary["sigma_mean"] + summary["sigma_std"] * noise[:, 1]).clamp(min=0)
    kept = centres(styles, (len(styles) + 1) // 2)
    return torch.where(kept[:, None, None], styles, torch.stack([mu, sigma], 1))


def oversample(labels: Tensor, count: int) -> Tensor:
    """Step 3: the indices of `count` samples to copy, each from the class that then has the fewest."""
    same = labels[:, None] == labels
    order = torch.randperm(len(labels), device=labels.device)
    size, place = same.sum(1), (same & (order < order[:, None])).sum(1)  # [B]: its class's size; its turn in it
    # A class copies its members in turn, so copy t of a sample is added when its class holds this many:
    held = size * torch.arange(1, count + 1, device=labels.device)[:, None] + place  # [count, B]
    return (held * len(labels) + order).flatten().topk(count, largest=False).indices % len(labels)


def explore(styles: Tensor, copies: Tensor, alpha: float = 3.0) -> Tensor:
    """Step 4: the styles of the copies, s + alpha (s - the batch's mean style)."""
    return styles[copies] + alpha * (styles[copies] - styles.mean(0))


def mix(styles: Tensor, concentration: float = 0.1) -> Tensor:
    """MixStyle (Zhou et al., ICLR 2021): each style mixed with a random other by a Beta draw."""
    device = styles.device if styles.is_cuda else "cpu"  # not every device has a Beta sampler
    shape = torch.full((len(styles), 1, 1), concentration, device=device)
    weight = torch.distributions.Beta(shape, shape, validate_args=False).sample().to(styles)
    return torch.lerp(styles[torch.randperm(len(styles), device=styles.device)], styles, weight)


class StyleLearning(nn.Module):
    """Steps 2-4 for one forward pass; it does nothing in eval mode. Copies follow the originals in the batch.

    Nothing is shifted until `received` holds a summary. `copies` is the oversampling size; None is the batch size.
    `stages` are those after which steps 3 and 4 may fire.
    """

    def __init__(
        self, alpha: float = 3.0, copies: int | None = None, p: float = 0.5, stages: Container[int] = (1, 2, 3)
    ) -> None:
        super().__init__()
        self.alpha, self.copies, self.p, self.stages = alpha, copies, p, stages
        self.received: dict[str, Tensor] | None = None
        self.oversampled = False

    def forward(self, x: Tensor, labels: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        if not self.training:
            return x, labels
        if stage == 1:
            self.oversampled = False
        summary = self.received if stage == 1 and coin(self.p) else None
        fires = stage in self.stages and coin(self.p)
        if summary is None and not fires:
            return x, labels
        old = style_of(x)
        new = old if summary is None else shift(old, summary)
        if fires and not self.oversampled and self.copies != 0:
            self.oversampled = True
            copies = oversample(labels, self.copies or len(x))
            new = torch.cat([new, explore(new, copies, self.alpha)])
            index = torch.cat([torch.arange(len(x), device=x.device), copies])
            x = x.permute(0, 2, 3, 1).index_select(0, index).permute(0, 3, 1, 2)  # stays channels-last
            old, labels = old[index], labels[index]
        return adain(x, old, mix(new) if fires else new), labels
