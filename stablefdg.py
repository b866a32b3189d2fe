"""StableFDG (Park et al., NeurIPS 2023), as its difference from the plain client."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from federated import Client, State
from reid_model import Output
from settings import Settings
from style import StyleLearning, style_of, summarise

SUMMARY_BATCHES = 8  # about one epoch of a client in the paper's PACS setting


class StableFDG(Client):
    convolutional_only = True
    fixed_step = False

    @classmethod
    def parts(cls, settings: Settings) -> dict[str, Any]:
        return super().parts(settings) | {"highlighter": settings.attention}  # step 5

    def share(self, batches: Iterator[tuple[Tensor, Tensor]]) -> State:  # step 1
        if not self.settings.shift:
            return {}
        styles = [style_of(self.model.extractor.maps(x, stages=1)) for x, _ in islice(batches, SUMMARY_BATCHES)]
        return summarise(torch.cat(styles))

    def begin(self, received: State) -> None:
        super().begin(received)
        s = self.settings
        self.styles = StyleLearning(s.alpha, s.oversample, stages=s.style_stages if s.explore else ())
        self.styles.received = received or None

    def predict(self, x: Tensor, y: Tensor) -> Output:
        return self.model(x, y, restyle=self.styles)  # steps 2-4
