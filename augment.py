"""Image augmentation for a whole batch at once, on its device. Each image gets its own random draws.

>>> import torch
>>> pixels = torch.randint(256, (4, 64, 32, 3), dtype=torch.uint8)
>>> Augment(pad=2, erase=0.5)(pixels).shape
torch.Size([4, 3, 64, 32])
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


@cache
def _statistics(device: torch.device) -> Tensor:
    return torch.tensor([MEAN, STD], device=device).view(2, 1, 3, 1, 1)


def normalise(x: Tensor) -> Tensor:
    mean, std = _statistics(x.device)
    return (x - mean) / std


def unnormalise(x: Tensor) -> Tensor:
    mean, std = _statistics(x.device)
    return x * std + mean


def to_input(pixels: Tensor) -> Tensor:
    """What a network sees at test time: uint8 [B, H, W, 3] -> normalised [B, 3, H, W]."""
    return normalise(pixels.permute(0, 3, 1, 2).contiguous() / 255)


def flip_and_crop(pixels: Tensor, flip: float, pad: int, edge: bool = False) -> Tensor:
    """Mirror with probability `flip`, pad with black or the `edge` pixels, crop back: [B, 3, H, W] of any type."""
    (b, _, h, w), device = pixels.shape, pixels.device
    top, left = torch.randint(2 * pad + 1, (2, b, 1), device=device)
    rows, columns = top + torch.arange(h, device=device), left + torch.arange(w, device=device)
    columns = torch.where(torch.rand(b, 1, device=device) < flip, columns.flip(1), columns)
    if edge:
        rows, columns = rows.clamp(pad, pad + h - 1), columns.clamp(pad, pad + w - 1)
    padded = F.pad(pixels, (pad, pad, pad, pad))
    padded = padded.gather(2, rows[:, None, :, None].expand(b, 3, h, w + 2 * pad))
    return padded.gather(3, columns[:, None, None, :].expand(b, 3, h, w))


def translate(x: Tensor, p: float) -> Tensor:
    """With probability p, enlarge by an eighth and crop back at a random place."""
    toss, *place = torch.rand(3, len(x), device=x.device)
    scale, zero = torch.where(toss < p, 1 / 1.125, 1.0), torch.zeros_like(toss)
    dx, dy = ((1 - scale) * (2 * u - 1) for u in place)
    theta = torch.stack([scale, zero, dx, zero, scale, dy], 1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def jitter(x: Tensor, strength: float) -> Tensor:
    """Scale the saturation, brightness and gamma of images in [0, 1], each by up to 1 +- strength."""
    saturation, brightness, gamma = 1 + strength * (2 * torch.rand(3, len(x), 1, 1, 1, device=x.device) - 1)
    return (torch.lerp(x.mean(1, keepdim=True), x, saturation) * brightness).clamp(0, 1) ** gamma


def erase(x: Tensor, p: float) -> Tensor:
    """Random erasing (Zhong et al., AAAI 2020) of normalised images: 2-40% of the area, aspect 0.3-3.3."""
    (b, _, h, w), device = x.shape, x.device
    area, aspect = torch.rand(2, b, 16, device=device)  # 16 boxes for each image; the first that fits is used
    area, aspect = (0.02 + 0.38 * area) * h * w, 0.3 + (1 / 0.3 - 0.3) * aspect
    height, width = (area * aspect).sqrt().round(), (area / aspect).sqrt().round()
    fits, first = ((height < h) & (width < w)).float().max(1, keepdim=True)
    toss, *place = torch.rand(3, b, 1, device=device)
    inside = []
    for side, length, u in zip((h, w), (height.gather(1, first), width.gather(1, first)), place, strict=True):
        position = torch.arange(side, device=device) - (u * (side - length + 1)).floor()
        inside.append((position >= 0) & (position < length) & (toss < p * fits))  # [B, side]
    # Like the DACS authors, fill with the values of MEAN although the image is already normalised.
    return torch.where(inside[0][:, None, :, None] & inside[1][:, None, None, :], _statistics(device)[0], x)


def _distort(x: Tensor) -> Tensor:
    """TransMatcher's augmentation of images in [0, 1]: rotation by up to 5 degrees; brightness, contrast and saturation
    times 0.5 to 2; hue by up to a tenth of a turn; and a white square of up to 0.8 of the shorter side."""
    (b, _, h, w), device = x.shape, x.device
    angle = math.radians(5) * (2 * torch.rand(b, device=device) - 1)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    theta = torch.stack([cos, -sin * h / w, zero, sin * w / h, cos, zero], 1).view(b, 2, 3)
    x = F.grid_sample(x, F.affine_grid(theta, list(x.shape), align_corners=False), "nearest", align_corners=False)

    def luma(x: Tensor) -> Tensor:
        return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]

    brightness, contrast, saturation = 0.5 + 1.5 * torch.rand(3, b, 1, 1, 1, device=device)
    x = (x * brightness).clamp(0, 1)
    x = torch.lerp(luma(x).mean((2, 3), keepdim=True), x, contrast).clamp(0, 1)
    x = torch.lerp(luma(x), x, saturation).clamp(0, 1)
    hue, grey = 0.2 * math.pi * (2 * torch.rand(b, 1, 1, 1, device=device) - 1), x.mean(1, keepdim=True)
    across = (x.roll(1, 1) - x.roll(-1, 1)) / math.sqrt(3)
    x = (grey + hue.cos() * (x - grey) + hue.sin() * across).clamp(0, 1)  # a rotation about the axis of the greys

    side = torch.randint(1, int(0.8 * min(h, w)), (b, 1), device=device)
    inside = []
    for length in (h, w):
        position = torch.arange(length, device=device) - (torch.rand(b, 1, device=device) * (length - side)).floor()
        inside.append((position >= 0) & (position < side))
    return x.masked_fill(inside[0][:, None, :, None] & inside[1][:, None, None, :], 1.0)


@dataclass(frozen=True)
class Augment:
    """uint8 [B, H, W, 3] -> a normalised training batch [B, 3, H, W], channels-last."""

    flip: float = 0.5
    pad: int = 0
    translate: float = 0.0
    jitter: float = 0.0
    erase: float = 0.0
    pad_edge: bool = False

    def __call__(self, pixels: Tensor) -> Tensor:
        x = flip_and_crop(pixels.permute(0, 3, 1, 2).contiguous(), self.flip, self.pad, self.pad_edge) / 255
        if self.translate:
            x = translate(x, self.translate)
        if self.jitter:
            x = jitter(x, self.jitter)
        x = normalise(x)
        if self.erase:
            x = erase(x, self.erase)
        return x.contiguous(memory_format=torch.channels_last)
