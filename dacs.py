"""DACS (Yang et al., AAAI 2024): Algorithm 1, as its difference from the plain client."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from federated import Client, Config, Settings, State, Turn
from losses import Output, authenticity_loss, diversity_loss, entropy, gradient_only_to
from stm import STM, channel_statistics

SNAPSHOT_ROUNDS = (0, 1, 2, 5, 10, 20, 30)  # the STM is kept as it was after these rounds, for Fig. 3


@dataclass(frozen=True)
class DACSConfig(Config):
    """The settings that this file reads, for use without run.py."""

    size: tuple[int, int] = (256, 128)
    lambda_div: float = 1.0
    lambda_au: float = 5.0
    distance: str = "wasserstein"
    stm_level: str = "spatial"
    au_terms: str = "both"


class DACS(Client):
    """`model` is the local-side global model f_G, `local` is f_L and `stm` is phi."""

    fixed_step = True
    snapshots: Tensor

    def __init__(self, model: Any, settings: Settings, turn: Turn) -> None:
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
            log["expert"] = L_expert = f_L.loss(f_L(x, y))  # Eq. 7
            self.backward(L_expert)  # [3]
            self.update(self.local_optimizer)

        # Stage 2: joint optimisation of Eq. 8,
        #   L = L_loc(x, y; f_G) + L_loc(phi(x), y; f_G, phi) + lambda_div L_div + lambda_au L_au.
        # Its first term goes back alone, so that one set of activations is held at a time.
        L_loc, logits = self.loss_and_logits(x, y)
        self.backward(L_loc)  # [3]
        log["loss"] = L_loc
        if self.turn.round > 0:  # the first round has no STM
            x_novel = phi(x)  # Eq. 2
            if f_L is not None:
                with self.frozen_local:  # x' must not move its BatchNorm statistics
                    H_L_novel = self.entropy_for_stm(x_novel, f_L(x_novel, y).logits)  # [2]
            novel = f_G(x_novel, y)
            L_novel = f_G.loss(novel)
            L_div = diversity_loss(*channel_statistics(x), phi.mu_hat, phi.sigma_hat, s.distance)  # Eq. 4
            L_au: Tensor | float = 0.0
            log |= {"novel": L_novel, "div": L_div}
            if f_L is not None:
                H_G, H_G_novel = entropy(logits), self.entropy_for_stm(x_novel, novel.logits, keep_graph=True)  # [1]
                L_au = authenticity_loss(H_G, H_G_novel, H_L_novel, s.au_terms)  # Eq. 6
                log |= {"H_G": H_G, "H_G_novel": H_G_novel, "H_L_novel": H_L_novel, "au": L_au}
            self.backward(L_novel + self.lambda_div * L_div + s.lambda_au * L_au)  # the rest of Eq. 8 [3]
        self.correct_gradients()
        self.update(self.optimizer)  # f_G and phi
        return {name: value.detach() for name, value in log.items()}

    def loss_and_logits(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The `loss` hook's value, and the detached logits that f_G gave for x on the way."""
        outputs: list[Output] = []
        with self.model.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
            loss = self.loss(x, y)
        with torch.no_grad():
            output = outputs[0] if outputs else self.predict(x, y)  # a loss may call the model's layers one by one
        return loss, output.logits[: len(x)].detach()

    def entropy_for_stm(self, x_novel: Tensor, logits: Tensor, keep_graph: bool = False) -> Tensor:
        """H of Eq. 5, with a gradient that trains the STM and neither model."""
        return gradient_only_to(x_novel, entropy(logits), keep_graph, self.gradient_scale)

    def trained(self) -> Iterable[nn.Parameter]:
        return [*super().trained(), *self.stm.parameters()]

    def begin(self, received: State) -> None:
        super().begin(received)
        if self.local is not None:
            self.local_optimizer = self.sgd(self.local.parameters())
            self.frozen_local = Freezer(self.local.train())

    def stm_state(self) -> Tensor:
        return torch.stack([self.stm.mu_hat, self.stm.sigma_hat]).detach()  # [2, C, H, W]

    def finish(self) -> dict[str, Any]:
        self.snapshots[sum(round <= self.turn.round for round in SNAPSHOT_ROUNDS) :] = self.stm_state()
        return super().finish() | {"stm_moved": (self.stm_state() - self.snapshots[0]).square().mean().sqrt()}


class Freezer:
    """Inside `with`, the module is as after `.eval().requires_grad_(False)`. Its layers are listed once, since walking
    a ResNet-50 four times a step costs as much as launching a hundred kernels."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = [vars(layer) for layer in module.modules() if layer.training]
        self.weights = [weight for weight in module.parameters() if weight.requires_grad]

    def switch(self, training: bool) -> None:
        for layer in self.layers:
            layer["training"] = training
        for weight in self.weights:
            weight.requires_grad = training

    def __enter__(self) -> None:
        self.switch(False)

    def __exit__(self, *error: object) -> None:
        self.switch(True)
