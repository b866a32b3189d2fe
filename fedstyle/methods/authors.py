"""The methods as their authors' code runs them, each as its difference from ours, which follow the papers.

docs/differences.md lists what these follow, how closely, and what still differs.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import Highlighter
from dacs import DACS, Freezer
from data import Site
from federated import Client, State, Turn
from fedstyle.models.backbones import backbone_of
from fedstyle.models.extractor import Model
from fedstyle.settings import Settings
from losses import Output, authenticity_loss, diversity_loss, gradient_only_to
from stablefdg import StableFDG
from style import StyleLearning, adain, coin, mix

Batch = tuple[Tensor, Tensor]


def _on_vit(settings: Settings) -> bool:
    """DACS's authors have separate scripts for it."""
    return backbone_of(settings.backbone).family == "vit"


class DACSCode(Client):
    """The networks and the schedule that all of DACS's scripts share."""

    @classmethod
    def defaults(cls, settings: Settings) -> dict[str, Any]:
        changes = super().defaults(settings)
        if settings.task == "reid" and not settings.preset:  # a preset keeps its own
            changes["rounds"] = 41
        if _on_vit(settings):
            changes["weights"] = "google/vit-base-patch16-224"
        return changes

    @classmethod
    def parts(cls, settings: Settings) -> dict[str, Any]:
        parts = super().parts(settings)
        if _on_vit(settings):
            parts |= {"neck": False, "drop_path": 0.1, "vit_as_dacs": True}
        if settings.backbone == "resnet18" and settings.last_stage == 4:
            parts["last_stride"] = 2
        return parts


class FedPavAuthors(DACSCode):
    """The baseline of DACS's tables. Unlike their DACS, it has momentum only with a ViT."""

    fixed_step = True

    @classmethod
    def defaults(cls, settings: Settings) -> dict[str, Any]:
        return super().defaults(settings) | ({} if _on_vit(settings) else {"momentum": 0.0})


def masked_entropy(logits: Tensor) -> Tensor:
    """H of Eq. 5, without the classes whose probability is under 1e-6."""
    log_p = logits.log_softmax(1)
    p = log_p.exp()
    return -(p * log_p * (p >= 1e-6)).sum(1).mean()


class DACSAuthors(DACSCode, DACS):
    """`local`, f_L, is an extractor alone. It borrows f_G's classifier psi, which L_au trains along with the STM."""

    fixed_step = True
    local: Any

    def __init__(self, model: Model, settings: Settings, turn: Turn) -> None:
        super().__init__(model, settings, turn)
        if self.local is not None:
            self.local = self.local.extractor

    @classmethod
    def defaults(cls, settings: Settings) -> dict[str, Any]:
        return super().defaults(settings) | ({} if _on_vit(settings) else {"lambda_au": 1.0})

    def begin(self, received: State) -> None:
        super().begin(received)
        self.frozen_extractor = Freezer(self.model.extractor)

    def step(self, x: Tensor, y: Tensor) -> State:
        """The numbers in brackets count network passes, 14 in all."""
        f_G, f_L, psi, phi, s, log = self.model, self.local, self.model.classifier, self.stm, self.settings, {}

        # Stage 1: expert training
        if f_L is not None:
            features = f_L(x)
            log["expert"] = f_G.loss(Output(features, psi(features), y))  # Eq. 7
            self.backward(log["expert"])  # [3]
            psi.zero_grad()
            self.update(self.local_optimizer)

        # Stage 2: joint optimisation
        log["loss"] = self.loss(x, y)
        self.backward(log["loss"])  # [3]
        if self.turn.round > 0:
            variance, mu = torch.var_mean(x, (2, 3), keepdim=True)  # unbiased
            x_novel = (x - mu) / (variance.sqrt() + 1e-8) * phi.sigma_hat + phi.mu_hat  # Eq. 2
            L_au: Tensor | float = 0.0
            if f_L is not None:
                with self.frozen_extractor:  # in eval mode, on BatchNorm statistics that x has moved and x' has not
                    H_G = masked_entropy(psi(f_G.extractor(x)))  # [1]
                    H_G_novel = self.novel_entropy(f_G.extractor, x_novel)  # [2]
                H_L_novel = self.novel_entropy(f_L, x_novel)  # [2], in training mode
                L_au = authenticity_loss(H_G, H_G_novel, H_L_novel, s.au_terms)  # Eq. 6
                log |= {"H_G": H_G, "H_G_novel": H_G_novel, "H_L_novel": H_L_novel, "au": L_au}
            L_novel = f_G.loss(f_G(x_novel, y))
            if s.distance == "wasserstein":  # Eq. 4, with variances in place of deviations
                L_div = diversity_loss(mu, variance, phi.mu_hat, phi.sigma_hat.square())
            else:
                L_div = diversity_loss(mu, variance.sqrt(), phi.mu_hat, phi.sigma_hat, s.distance)
            self.backward(L_novel + self.lambda_div * L_div + s.lambda_au * L_au)  # the rest of Eq. 8 [3]
            log |= {"novel": L_novel, "div": L_div}
        self.correct_gradients()
        self.update(self.optimizer)  # f_G and phi
        return {name: value.detach() for name, value in log.items()}

    def novel_entropy(self, extractor: nn.Module, x_novel: Tensor) -> Tensor:
        """H(psi(extractor(x'))), with a gradient that reaches x' and psi but not the extractor."""
        psi, features = self.model.classifier, extractor(x_novel)
        to_x = gradient_only_to(x_novel, masked_entropy(psi(features)), scale=self.gradient_scale)
        to_psi = masked_entropy(psi(features.detach()))
        return to_x + (to_psi - to_psi.detach())


def unbiased_style(x: Tensor) -> Tensor:
    """`style.style_of` with the unbiased variance, and not detached: [B, C, H, W] -> [B, 2, C]."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mu = torch.var_mean(x, (2, 3), correction=1 if x.shape[2] * x.shape[3] > 1 else 0)
    return torch.stack([mu, (variance + 1e-6).sqrt()], 1)


def seeds(squared: Tensor, k: int) -> Tensor:
    """The k points that scikit-learn's k-means++ picks, from squared distances [B, B]. Each is the best of a few
    candidates, drawn in proportion to their squared distance from the nearest pick so far."""
    picks = [torch.randint(len(squared), (1,), device=squared.device)]
    nearest = squared.index_select(0, picks[0])  # [1, B]
    # The argmax of weight / Exp(1) is a draw in proportion to weight.
    for races in squared.new_empty(k - 1, 2 + int(math.log(k)), len(squared)).exponential_().clamp(min=1e-20):
        candidates = (nearest / races).argmax(1)
        outcomes = torch.minimum(nearest, squared.index_select(0, candidates))
        best = outcomes.sum(1).argmin(0, keepdim=True)
        picks.append(candidates.index_select(0, best))
        nearest = outcomes.index_select(0, best)
    return torch.cat(picks)


def shift_to_centres(styles: Tensor, summary: State) -> Tensor:
    """Step 2. The batch's first half takes the centres of one k-means step, whichever samples those came from; the
    second half draws its styles from `summary`."""
    points, k = styles.flatten(1), (len(styles) + 1) // 2
    squared = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist").square()
    picks = seeds(squared, k)
    members = squared.index_select(0, picks).argmin(0) == torch.arange(k, device=styles.device)[:, None]  # [k, B]
    members = members.scatter(1, picks[:, None], True).to(points.dtype)  # so that no twin of a seed is left empty
    centres = members @ points / members.sum(1, keepdim=True)
    noise = torch.randn_like(styles[k:])
    mu = summary["mu_mean"] + summary["mu_std"] * noise[:, 0]
    sigma = (summary["sigma_mean"] + summary["sigma_std"] * noise[:, 1]).clamp(min=0)
    return torch.cat([centres.view_as(styles[:k]), torch.stack([mu, sigma], 1)])


def balance(labels: Tensor, clean_labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Step 3: `count` more samples, each for a class that then has the fewest. A class of one first gets its image
    of the clean batch; every other is a copy of a random member.

    Returns their indices in the two batches joined, and which of them are not copies.
    """
    device, same = labels.device, labels[:, None] == labels
    held = same.sum(1) + torch.arange(count, device=device)[:, None]  # [count, B]: a class's size at each of its turns
    order = (held + torch.rand(held.shape, device=device)).masked_fill(same.tril(-1).any(1), torch.inf)
    turns = order.flatten().topk(count, largest=False).indices
    classes, alone, new = labels[turns % len(labels)], held[0][turns % len(labels)] == 1, held.flatten()[turns] == 1
    in_clean = classes[:, None] == clean_labels
    in_clean = in_clean & (in_clean.cumsum(1) == 1) & alone[:, None]  # the first image of its class
    new = new & in_clean.any(1)
    members = torch.cat([(classes[:, None] == labels) & ~new[:, None], in_clean], 1)
    return ((1 + torch.rand(members.shape, device=device)) * members).argmax(1), new


class AuthorsStyleLearning(StyleLearning):
    """Steps 2-4. Gradients pass through the statistics that normalise a map in exploration, but not in shifting."""

    clean: dict[int, Batch]  # by stage, the clean batch's maps and labels

    def forward(self, x: Tensor, labels: Tensor, stage: int) -> Batch:
        if not self.training:
            return x, labels
        if stage == 1:
            self.oversampled = False
            if self.received is not None and coin(self.p):
                old = unbiased_style(x.detach())
                x = adain(x, old, shift_to_centres(old, self.received))
        if stage not in self.stages or not coin(self.p):
            return x, labels
        if self.oversampled or self.copies == 0:
            old = unbiased_style(x)
            return adain(x, old, mix(old.detach())), labels
        self.oversampled = True
        clean_maps, clean_labels = self.clean[stage]
        index, new = balance(labels, clean_labels, self.copies or len(x))
        copies = F.pad(~new, (len(x), 0))[:, None, None]
        index = torch.cat([torch.arange(len(x), device=x.device), index])
        x = torch.cat([x, clean_maps]).permute(0, 2, 3, 1).index_select(0, index).permute(0, 3, 1, 2)  # channels-last
        old = unbiased_style(x)
        styles = old.detach()
        mean = (styles * ~copies).sum(0) / (~copies).sum()
        explored = torch.where(copies, styles + self.alpha * (styles - mean), styles)  # step 4
        return adain(x, old, mix(explored)), torch.cat([labels, clean_labels])[index]


class AuthorsHighlighter(Highlighter):
    """Step 5 with other partners, on the layers of `plain`. In eval mode the two are the same."""

    clean: Tensor | None = None  # the clean batch's last maps

    def __init__(self, plain: Highlighter) -> None:
        nn.Module.__init__(self)
        self.theta_q, self.theta_k = plain.theta_q, plain.theta_k

    def query(self, x: Tensor) -> Tensor:
        return F.normalize(self.theta_q(x), dim=1).mean((2, 3), keepdim=True)

    def attention(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        if not self.training or labels is None or self.clean is None:
            return super().attention(x, labels)
        same, place = labels[:, None] == labels, torch.arange(len(x), device=x.device)
        following = ((place - place[:, None] - 1) % len(x)).masked_fill(~same, len(x)).argmin(1)  # the next of a class
        own = self.query(x)
        # A lone sample's query is row `label` of the clean batch. That batch is shuffled, so the row is of any class.
        borrowed = self.query(self.clean).index_select(0, labels % len(self.clean))
        alone = (following == place)[:, None, None, None]
        query = torch.where(alone, borrowed, (own + own.index_select(0, following)) / 2)
        similarity = (query * F.normalize(self.theta_k(x), dim=1)).sum(1, keepdim=True)
        return similarity.flatten(1).softmax(1).view_as(similarity)


def one_of_each_class(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` rows: one for each class, in a random order. If classes run out, rows are taken again."""
    shuffled = rng.permutation(len(labels))
    return np.resize(rng.permutation(shuffled[np.unique(labels[shuffled], return_index=True)[1]]), count)


class StableFDGAuthors(StableFDG):
    """Each step first passes a clean batch, of one image a class. That moves the BatchNorm statistics, and gives
    partners to samples that are alone in their class."""

    clean: Batch | None = None
    styles: AuthorsStyleLearning

    def __init__(self, model: Model, settings: Settings, turn: Turn) -> None:
        super().__init__(model, settings, turn)
        if (highlighter := model.extractor.highlighter) is not None:
            for theta in (highlighter.theta_q, highlighter.theta_k):
                # Kaiming's start. In a ResNet it is by the fan-out of a layer for queries, keys and unused values.
                fan = theta.in_channels if settings.backbone == "convnet" else 3 * theta.out_channels
                nn.init.normal_(theta.weight, std=math.sqrt(2 / fan))
                nn.init.zeros_(theta.bias)  # type: ignore[arg-type]

    @classmethod
    def defaults(cls, settings: Settings) -> dict[str, Any]:
        changes = {"weighting": "equal", "dirichlet_cap": True, "centre_crop": settings.task == "classification"}
        return super().defaults(settings) | changes

    def share(self, batches: Iterator[Batch]) -> State:  # step 1
        if not self.settings.shift or self.turn.round == 0:
            return {}
        epoch = islice(batches, math.ceil(self.turn.steps / (self.settings.epochs or 1)))
        styles = torch.cat([unbiased_style(self.first_maps(x, y)) for x, y in epoch])
        variance, mean = torch.var_mean(styles, 0)
        spread = (variance + 1e-6).sqrt()
        return {"mu_mean": mean[0], "mu_std": spread[0], "sigma_mean": mean[1], "sigma_std": spread[1]}

    def begin(self, received: State) -> None:
        super().begin(received)
        self.styles = AuthorsStyleLearning(self.styles.alpha, self.styles.copies, stages=self.styles.stages)
        self.styles.received = received or None
        if (highlighter := self.model.extractor.highlighter) is not None:  # only now, so that a plain one is saved
            self.model.extractor.highlighter = AuthorsHighlighter(highlighter)

    def clean_size(self) -> int:
        """A re-ID site has too many identities to show them all."""
        classes = len(self.model.classifier.weight)
        return min(classes, self.settings.batch_size) if self.settings.task == "reid" else classes

    def batches(self, site: Site, rng: np.random.Generator) -> Iterator[Batch]:
        """The usual batches. The clean batch is drawn anew for each epoch."""
        epoch = max(len(site) // self.settings.batch_size, 1)
        rows = [one_of_each_class(site.labels, self.clean_size(), rng) for _ in range(0, site.steps, epoch)]
        clean = site.batches(rng, iter(rows))
        for number, batch in enumerate(super().batches(site, rng)):
            if number % epoch == 0:
                self.clean = next(clean)
            yield batch

    def predict(self, x: Tensor, y: Tensor) -> Output:
        """Without `batches`, the first images of x stand in for the clean batch."""
        extractor, by_stage = self.model.extractor, {}

        def keep(maps: Tensor, labels: Tensor, stage: int) -> Batch:
            by_stage[stage] = maps, labels
            return maps, labels

        clean = self.clean or (x[: self.clean_size()], y[: self.clean_size()])
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.settings.task != "reid"):  # there, none is alone
            last = extractor.trunk(*clean, keep)[0]
        self.styles.clean = by_stage
        if isinstance(extractor.highlighter, AuthorsHighlighter):
            extractor.highlighter.clean = last
        return super().predict(x, y)
