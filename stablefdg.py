"""StableFDG (Park et al., NeurIPS 2023), as its difference from the plain client.

Its model's `forward(x, labels, restyle)` calls `x, labels = restyle(x, labels, stage)` after stages 1, 2 and 3.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor

from federated import Client, Config, Settings, State
from losses import Output
from style import StyleLearning, style_of, summarise

SUMMARY_BATCHES = 8  # about one epoch of a client in the paper's PACS setting


@dataclass(frozen=True)
class StableFDGConfig(Config):
    """The settings that this file reads, for use without run.py."""

    shift: bool = True
    explore: bool = True
    alpha: float = 3.0
    oversample: int | None = None
    style_stages: tuple[int, ...] = (1, 2, 3)


class _FirstMaps(Exception):
    """Ends a forward pass after its first stage."""


def no_stage_to_restyle(extractor: Any, settings: Settings) -> str | None:
    last = len(extractor.stages)
    if last == 1:
        return "it works between stages, and this network has only one. Give it several."
    if min(settings.style_stages) >= last:
        return f"--style-stages names none before the network's last, stage {last}. Pass --style-stages {last - 1}."
    return None


class StableFDG(Client):
    convolutional_only = True

    @classmethod
    def parts(cls, settings: Settings) -> dict[str, Any]:
        return super().parts(settings) | {"highlighter": settings.attention}  # step 5

    @classmethod
    def obstacle(cls, extractor: Any, settings: Settings) -> str | None:
        missing = no_stage_to_restyle(extractor, settings) if settings.explore else None
        return missing or super().obstacle(extractor, settings)

    def share(self, batches: Iterator[tuple[Tensor, Tensor]]) -> State:  # step 1
        if not self.settings.shift:
            return {}
        return summarise(torch.cat([style_of(self.first_maps(x, y)) for x, y in islice(batches, SUMMARY_BATCHES)]))

    def begin(self, received: State) -> None:
        super().begin(received)
        s = self.settings
        self.styles = (
            StyleLearning(s.alpha, s.oversample, stages=s.style_stages) if s.explore else StyleLearning(stages=())
        )
        self.styles.received = received or None

    def predict(self, x: Tensor, y: Tensor) -> Output:
        return self.model(x, y, restyle=self.styles)  # steps 2-4

    def first_maps(self, x: Tensor, y: Tensor) -> Tensor:
        def stop(maps: Tensor, labels: Tensor, stage: int) -> NoReturn:
            raise _FirstMaps(maps)

        try:
            self.model(x, y, restyle=stop)
        except _FirstMaps as first:
            return first.args[0]
        raise TypeError("StableFDG needs a model of several stages, whose forward pass calls `restyle` between them")
