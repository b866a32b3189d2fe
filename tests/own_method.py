"""A user's method file that uses every way to extend at once. The tests pass it to --method."""

import runpy
from pathlib import Path

import numpy as np
import torch

from dacs import DACS
from data import identity_batches

EXAMPLES = Path(__file__).parent.parent / "examples"
FedAvgM = runpy.run_path(str(EXAMPLES / "fedavgm.py"))["FedAvgM"]
IBNNet = runpy.run_path(str(EXAMPLES / "own_backbone.py"))["IBNNet"]


class NoisyServer(FedAvgM.server_class):
    def aggregate(self, state):
        new = super().aggregate(state)
        return {key: value + 1e-3 * torch.randn_like(value) if value.ndim > 1 else value for key, value in new.items()}


class Rarest(DACS):
    """Each batch holds the two identities that have been seen least, over all turns."""

    def __init__(self, model, settings, turn):
        super().__init__(model, settings, turn)
        self.register_buffer("seen", torch.zeros(len(model.classifier.weight)))

    def batches(self, site, rng):
        def chosen():
            while True:
                people = np.argsort(self.seen.cpu().numpy(), kind="stable")[:2]
                self.seen[people] += 1
                yield people

        return site.batches(rng, identity_batches(site.labels, site.cameras, 2, 4, rng, chosen()))


class Everything(Rarest, IBNNet, FedAvgM):
    server_class = NoisyServer
