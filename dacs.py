"""DACS (Yang et al., AAAI 2024): Algorithm 1, as its difference from the plain client."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from federated import Client, State, Turn
from losses import authenticity_loss, diversity_loss, entropy, gradient_only_to
from reid_model import Model
from settings import Settings
from stm import STM, channel_statistics

SNAPSHOT_ROUNDS = (0, 1, 2, 5, 10, 20, 30)  # the STM is kept as it was after these rounds, for Fig. 3


class DACS(Client):
    """`model` is the local-side global model f_G, `local` is f_L and `stm` is phi."""

    snapshots: Tensor

    def __init__(self, model: Model, settings: Settings, turn: Turn) -> None:
        super().__init__(model, settings, turn)
        spatial = settings.stm_level == "spatial"
        self.stm = STM(3, *(settings.size if spatial else (1, 1)))
        # A channel-level element gets the same pull as a spatial one. With H W times more, it overflows.
        self.lambda_div = settings.lambda_div / (1 if spatial else settings.size[0] * settings.size[1])
        self.local = copy.deepcopy(model) if settings.lambda_au else None  # only Eq. 6 reads f_L
        self.register_buffer("snapshots", torch.stack([self.stm_state()] * len(SNAPSHOT_ROUNDS)))

    def step(self, x: Tensor, y: Tensor) -> State:
        """Lines 4-11 of Algorithm 1. The numbers in brackets count network passes, 12 in all."""
        f_G, f_L, phi, s, log = self.model, self.local, self.stm, self.settings, {}

        # Stage 1: expert training
        if f_L is not None:
            log["expert"] = f_L.train().requires_grad_(True).loss(f_L(x, y))  # Eq. 7
            log["expert"].backward()  # [3]
            self.update(self.local_optimizer)
            f_L.eval().requires_grad_(False)  # frozen: x' must not move its BatchNorm statistics

        # Stage 2: joint optimisation. Eq. 8's first term goes back alone, to hold one set of activations at a time.
        original = self.predict(x, y)
        log["loss"] = f_G.loss(original)  # L_loc(x, y; f_G)
        log["loss"].backward()  # [3]
        if self.turn.round > 0:
            x_novel = phi(x)  # Eq. 2
            if f_L is not None:
                log["H_L_novel"] = gradient_only_to(x_novel, entropy(f_L(x_novel).logits))  # [2]
            novel = f_G(x_novel, y)
            log["novel"] = f_G.loss(novel)  # L_loc(phi(x), y; f_G, phi)
            log["div"] = diversity_loss(*channel_statistics(x), phi.mu_hat, phi.sigma_hat, s.distance)  # Eq. 4
            rest = log["novel"] + self.lambda_div * log["div"]
            if f_L is not None:
                log["H_G"] = entropy(original.logits[: len(x)].detach())
                log["H_G_novel"] = gradient_only_to(x_novel, entropy(novel.logits), keep_graph=True)  # [1]
                log["au"] = authenticity_loss(log["H_G"], log["H_G_novel"], log["H_L_novel"], s.au_terms)  # Eq. 6
                rest = rest + s.lambda_au * log["au"]
            rest.backward()  # [3]
        self.update(self.optimizer)  # f_G and phi
        return {name: value.detach() for name, value in log.items()}

    def trained(self) -> Iterable[nn.Parameter]:
        return [*super().trained(), *self.stm.parameters()]

    def begin(self, received: State) -> None:
        super().begin(received)
        if self.local is not None:
            self.local_optimizer = self.sgd(self.local.parameters())

    def stm_state(self) -> Tensor:
        return torch.stack([self.stm.mu_hat, self.stm.sigma_hat]).detach()  # [2, C, H, W]

    def finish(self) -> State:
        self.snapshots[sum(round <= self.turn.round for round in SNAPSHOT_ROUNDS) :] = self.stm_state()
        return super().finish() | {"stm_moved": (self.stm_state() - self.snapshots[0]).square().mean().sqrt()}
