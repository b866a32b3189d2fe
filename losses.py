"""The losses of DACS (Yang et al., AAAI 2024): diversity (Eq. 4), authenticity (Eq. 6), re-ID (Eq. 7).

>>> import torch
>>> features, logits, labels = torch.randn(8, 32), torch.randn(8, 2), torch.arange(8) // 4
>>> local_loss(features, logits, labels).shape
torch.Size([])

L_au trains the STM alone. So H(f_G(x)) is detached, and the entropies on x' pass through `gradient_only_to`:

>>> phi, f_G, f_L = (torch.nn.Linear(32, 32) for _ in range(3))
>>> x_novel = phi(features)
>>> H_G_novel, H_L_novel = (gradient_only_to(x_novel, entropy(f(x_novel))) for f in (f_G, f_L))
>>> authenticity_loss(entropy(f_G(features)).detach(), H_G_novel, H_L_novel).backward()
>>> [module.weight.grad is not None for module in (phi, f_G, f_L)]
[True, False, False]
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Output(NamedTuple):
    """What a client's model returns."""

    features: Tensor  # [B, D]
    logits: Tensor  # [B, classes]
    labels: Tensor | None  # [B]; B grows when a style step oversamples
    snr_pools: Sequence[Tensor] = ()


def _full(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def diversity_loss(
    mu: Tensor, sigma: Tensor, mu_hat: Tensor, sigma_hat: Tensor, distance: str = "wasserstein"
) -> Tensor:
    """Eq. 3-4: minus the distance from N(mu, sigma^2) to N(mu_hat, sigma_hat^2).

    mu and sigma are [B, C, 1, 1]; mu_hat and sigma_hat are [C, H, W]. The distance is a mean over the batch and
    the elements: summed, as Eq. 4 prints it, it grows by a fixed factor each step until it overflows.
    """
    gap = (_full(mu) - mu_hat).square()
    if distance == "wasserstein":
        return -(gap + (_full(sigma) - sigma_hat).square()).mean()
    var, var_hat = _full(sigma).square() + 1e-8, _full(sigma_hat).square() + 1e-8
    if distance == "kl":
        return -0.5 * ((var_hat / var).log() + (var + gap) / var_hat - 1).mean()
    if distance == "jsd":  # JSD has no closed form here, so the mixture is taken as the Gaussian with its moments
        var_mixture = (var + var_hat) / 2 + gap / 4
        return -(0.5 * var_mixture.log() - 0.25 * (var * var_hat).log()).mean()
    raise ValueError(f"distance must be wasserstein, kl or jsd, not {distance!r}")


def entropy(logits: Tensor) -> Tensor:
    """H of Eq. 5 in nats, averaged over the batch: [B, classes] -> []."""
    log_p = _full(logits).log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1).mean()


def authenticity_loss(h_global: Tensor, h_global_novel: Tensor, h_local_novel: Tensor, terms: str = "both") -> Tensor:
    """Eq. 6, from H(f_G(x)), H(f_G(x')) and H(f_L(x')). `terms` picks either half, as in Table 3(c)."""
    if terms not in ("both", "first", "second"):
        raise ValueError(f"terms must be both, first or second, not {terms!r}")
    first = F.softplus(h_global - h_global_novel)
    second = F.softplus(h_global_novel - h_local_novel)
    return first + second if terms == "both" else first if terms == "first" else second


def triplet_loss(features: Tensor, labels: Tensor, margin: float = 0.5) -> Tensor:
    """L_tri: each anchor's farthest positive against its nearest negative, by Euclidean distance."""
    with torch.autocast(features.device.type if features.is_cuda else "cpu", enabled=False):
        features = _full(features)
        squares = features.square().sum(1)
        distance = (squares[:, None] + squares - 2 * features @ features.T).clamp(min=1e-12).sqrt()  # [B, B]
    same = labels[:, None] == labels
    positive = distance.masked_fill(~same, 0).amax(1)
    negative = distance.masked_fill(same, torch.inf).amin(1)
    return F.relu(positive - negative + margin).mean()


def local_loss(features: Tensor, logits: Tensor, labels: Tensor, margin: float = 0.5, smoothing: float = 0.0) -> Tensor:
    """Eq. 7: L_tri + L_ce."""
    return triplet_loss(features, labels, margin) + F.cross_entropy(_full(logits), labels, label_smoothing=smoothing)


def contrastive_loss(features: Tensor, labels: Tensor, temperature: float = 0.07) -> Tensor:
    """Not DACS's: what `--contrastive` uses for L_loc. Each image must pick another of its identity out of the batch's
    other identities, by cosine (InfoNCE; van den Oord et al., 2018).

    The batch's mean is taken out first. What a site's images share would otherwise put every cosine near 1.
    """
    with torch.autocast(features.device.type if features.is_cuda else "cpu", enabled=False):
        features = _full(features)
        z = F.normalize(features - features.mean(0))
        logits = z @ z.T / temperature  # [B, B]
    same = labels[:, None] == labels
    pairs = same & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    negatives = logits.masked_fill(same, torch.finfo(logits.dtype).min / 2).logsumexp(1, keepdim=True)
    return (F.softplus(negatives - logits) * pairs).sum() / pairs.sum().clamp(min=1)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return upstream * ctx.saved_tensors[0], None, None


def gradient_only_to(x: Tensor, value: Tensor, keep_graph: bool = False, scale: Tensor | float = 1.0) -> Tensor:
    """The scalar `value`, with a gradient that reaches `x` but none of the weights between the two.

    This is how Eq. 6 trains the STM alone without a frozen copy of either model. It costs one input-gradient
    pass, made at once, and frees the activations unless `keep_graph` says that another loss needs them.
    In fp16, `scale` is the loss scale: without it, that pass underflows.
    """
    (gradient,) = torch.autograd.grad(value * scale, x, retain_graph=keep_graph)
    return _KnownGradient.apply(x, value.detach(), gradient / scale)
