"""The attention-based feature highlighter of StableFDG (Park et al., NeurIPS 2023), step 5.

Sim(X_i, X_j) = ((theta_q X_j + theta_q X_i) / 2)^T (theta_k X_i), for a sample j of i's class.

>>> import torch
>>> highlighter = Highlighter(channels=64)
>>> highlighter(torch.randn(5, 64, 7, 3), torch.tensor([0, 0, 1, 1, 2])).shape
torch.Size([5, 128])
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def partners(labels: Tensor) -> Tensor:
    """For each sample, a random other one of its class, or itself if it is alone there."""
    same = labels[:, None] == labels
    return ((1 + torch.rand(same.shape, device=labels.device)) * same).fill_diagonal_(0.5).argmax(1)


class Highlighter(nn.Module):
    """In eval mode, or without labels, a sample is its own partner."""

    def __init__(self, channels: int, dim: int = 30) -> None:
        super().__init__()
        self.theta_q = nn.Conv2d(channels, dim, 1)
        self.theta_k = nn.Conv2d(channels, dim, 1)

    def attention(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """The map [B, 1, H, W], which sums to one over each sample's positions."""
        # Sim is averaged over query positions. Doing that first avoids the HW x HW matrix.
        query = F.normalize(self.theta_q(x), dim=1).mean((2, 3), keepdim=True)  # [B, dim, 1, 1]
        key = F.normalize(self.theta_k(x), dim=1)  # [B, dim, H, W]
        if self.training and labels is not None:
            query = (query + query.index_select(0, partners(labels))) / 2
        similarity = (query * key).sum(1, keepdim=True)
        return similarity.flatten(1).softmax(1).view_as(similarity)

    def highlight(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """`x` weighted by the map, and scaled so that its average pool is the attention-weighted pool."""
        return x * (self.attention(x, labels) * (x.shape[2] * x.shape[3]))

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """The plain average pool joined with the weighted one: [B, C, H, W] -> [B, 2C]."""
        return torch.cat([x.mean((2, 3)), self.highlight(x, labels).mean((2, 3))], 1)
