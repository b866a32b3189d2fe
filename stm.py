"""The style transformation model of DACS (Yang et al., AAAI 2024), Eq. 1-2.

>>> import torch
>>> stm = STM(3, 256, 128)
>>> stm(torch.randn(4, 3, 256, 128)).shape
torch.Size([4, 3, 256, 128])
"""

import math

import torch
from torch import Tensor, nn


def channel_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 1: mu and sigma of each image and channel, [B, C, H, W] -> two of [B, C, 1, 1]."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mu = x.mean((2, 3), keepdim=True)
    # Unlike sqrt(variance), a norm has a finite gradient on a flat image.
    sigma = torch.linalg.vector_norm(x - mu, dim=(2, 3), keepdim=True) / math.sqrt(x.shape[2] * x.shape[3])
    return mu, sigma


class STM(nn.Module):
    """phi of Eq. 2. With a height and width of 1 it is the channel-level STM of Table 3(b)."""

    def __init__(self, channels: int = 3, height: int = 256, width: int = 128, eps: float = 1e-6) -> None:
        super().__init__()
        self.mu_hat = nn.Parameter(0.1 * torch.randn(channels, height, width))
        self.sigma_hat = nn.Parameter(1 + 0.1 * torch.randn(channels, height, width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if self.mu_hat.shape[1:] not in (x.shape[2:], (1, 1)):
            raise ValueError(f"the STM's size is {tuple(self.mu_hat.shape[1:])}, and the images' {tuple(x.shape[2:])}")
        mu, sigma = channel_statistics(x)
        return (x - mu) / (sigma + self.eps) * self.sigma_hat + self.mu_hat  # [B, C, H, W]
