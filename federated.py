"""Algorithm 2 of DACS: the plain client, the round, and the weighted average of Eq. 9.

At run time this file needs only torch and numpy, so the averaging can be copied alone:

>>> import torch
>>> weighted_average([{"w": torch.tensor([0.0])}, {"w": torch.tensor([4.0])}], [300, 100])
{'w': tensor([1.])}
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from data import Site
    from reid_model import Model, Output
    from settings import Settings

State = dict[str, Tensor]
Step = Callable[[Tensor, Tensor], State]


def weighted_average(state_dicts: Iterable[Mapping[str, Tensor]], weights: Iterable[float]) -> State:
    """Eq. 9, over every floating-point entry; other entries are copied from the first. Weights need not sum to one.

    The dicts are read one at a time, so a generator of them keeps only one in memory.
    """
    weights = [float(weight) for weight in weights]
    if not (weights and min(weights) >= 0 and 0 < sum(weights) < math.inf):
        raise ValueError(f"weights must be finite, not negative and not all zero: {weights}")
    total: State = {}
    dtypes: dict[str, torch.dtype] = {}
    for number, (state, weight) in enumerate(zip(state_dicts, weights, strict=True)):
        if number == 0:
            dtypes = {key: value.dtype for key, value in state.items()}
            for key, value in state.items():
                wide = torch.promote_types(value.dtype, torch.float32)
                total[key] = torch.zeros_like(value, dtype=wide) if value.is_floating_point() else value.clone()
        if odd := state.keys() ^ total.keys() or [key for key in state if state[key].shape != total[key].shape]:
            raise ValueError(f"state dict {number} differs from the first in the keys or shapes {sorted(odd)}")
        for key, value in state.items():
            if value.is_floating_point():
                total[key].add_(value.detach().to(total[key].device), alpha=weight / sum(weights))
    return {key: value.to(dtypes[key]) for key, value in total.items()}


@dataclass(frozen=True)
class Turn:
    """What a client knows of the round in which it trains."""

    round: int = 0  # from 0
    steps: int = 1
    fraction: float = 1.0  # the part of all images that this round's participants hold
    first: bool = True  # this client has not trained before


class Client(nn.Module):
    """The plain client, FedPav or FedAvg. A method overrides only the hooks in which it differs.

    A client lasts for one turn and is built on the starting model. Of the modules and buffers that `__init__`
    gives it, those that `uploads` names are averaged by the server, and those that `keeps` names are restored
    for its next turn.
    """

    federated = True  # if not, the sources are pooled into one site
    first_source_only = False
    convolutional_only = False
    fixed_step = True  # every step runs the same kernels on the same shapes, so a CUDA graph can replay it

    def __init__(self, model: Model, settings: Settings, turn: Turn) -> None:
        super().__init__()
        self.model, self.settings, self.turn = model, settings, turn

    @classmethod
    def defaults(cls, settings: Settings) -> dict[str, Any]:
        """Settings that this method changes, unless a flag sets them."""
        return {}

    @classmethod
    def parts(cls, settings: Settings) -> dict[str, Any]:
        """Fields of `reid_model.Spec` that this method's model needs."""
        return {}

    def uploads(self, key: str) -> bool:
        """Whether an entry of `state_dict()` goes to the server. Identities differ by site, so their classifiers
        stay there."""
        return key.startswith("model.extractor." if self.settings.task == "reid" else "model.")

    def keeps(self, key: str) -> bool:
        """Whether an entry stays with the client and is never overwritten by the server."""
        return not self.uploads(key)

    def share(self, batches: Iterator[tuple[Tensor, Tensor]]) -> State:
        """A message, made before training, that the server hands to another participant."""
        return {}

    def begin(self, received: State) -> None:
        """Called before the first step, with another participant's message if there is one."""
        self.optimizer = self.sgd(self.trained())

    def trained(self) -> Iterable[nn.Parameter]:
        return self.model.parameters()

    def predict(self, x: Tensor, y: Tensor) -> Output:
        return self.model(x, y)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return self.model.loss(self.predict(x, y))

    def correct_gradients(self) -> None:
        """Called between the backward pass and the update."""

    def step(self, x: Tensor, y: Tensor) -> State:
        """Train on a batch. Returns scalars to log, still on the device."""
        loss = self.loss(x, y)
        loss.backward()
        self.correct_gradients()
        self.update(self.optimizer)
        return {"loss": loss.detach()}

    def finish(self) -> State:
        """Called after the last step. Returns more scalars to log."""
        return {}

    @property
    def lr(self) -> float:
        return self.settings.lr * 0.5 ** sum(self.turn.round >= milestone for milestone in self.settings.milestones)

    def sgd(self, parameters: Iterable[nn.Parameter]) -> torch.optim.SGD:
        s, parameters = self.settings, list(parameters)
        fused = parameters[0].device.type in ("cpu", "cuda")
        return torch.optim.SGD(parameters, self.lr, s.momentum, weight_decay=s.weight_decay, fused=fused)

    def update(self, optimizer: torch.optim.SGD) -> None:
        if self.settings.clip:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], self.settings.clip)
        optimizer.step()
        optimizer.zero_grad()


class Link:
    """How clients reach the server: here within one process, in `ranks.py` across several."""

    rank, size = 0, 1

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, on every process."""
        return [value]

    def from_server(self, value: Any) -> Any:
        return value

    def average(self, weights: dict[int, int], mine: Iterable[int], make: Callable[[int], State]) -> State:
        """Eq. 9 over what each client in `weights` makes. This process runs those that are in `mine`."""
        return weighted_average(map(make, weights), weights.values())

    def merge(self, mine: dict[Any, Any]) -> dict[Any, Any]:
        return dict(sorted(item for part in self.gather(mine) for item in part.items()))


def stream(seed: int, round: int, client: int, purpose: int) -> np.random.Generator:
    """Seed torch for this (seed, round, client), and return a numpy generator of the same stream."""
    rng = np.random.default_rng([seed, round, client, purpose])
    torch.manual_seed(int(rng.integers(2**63)))
    return rng


START, DRAW, SHARE, TRAIN = range(4)  # the purposes of streams


@dataclass
class Federation:
    """The server's state, and the clients that this process runs, one at a time."""

    settings: Settings
    sites: dict[int, Site]
    new_client: Callable[[Site, Turn], Client]
    private: MutableMapping[int, State] = field(default_factory=dict)
    link: Link = field(default_factory=Link)
    stepper: Callable[[Client], Step] = lambda client: client.step
    on_step: Callable[[Site, State], None] = lambda site, losses: None

    def __post_init__(self) -> None:
        self.sizes: dict[int, int] = self.link.merge({i: len(site) for i, site in self.sites.items()})  # M_i
        stream(self.settings.seed, 0, 0, START)
        client = self.new_client(next(iter(self.sites.values())), Turn())
        self.shares = type(client).share is not Client.share
        state = {key: value for key, value in client.state_dict().items() if client.uploads(key)}
        self.state: State = self.link.from_server(state)  # theta_S

    def participants(self, round: int) -> list[int]:
        """This round's clients, in a random order."""
        rng = np.random.default_rng([self.settings.seed, round, 0, DRAW])
        return rng.permutation(len(self.sizes))[: self.settings.per_round].tolist()

    def client(self, i: int, round: int) -> Client:
        """Step 4, redistribution: client i, with the server's weights and what it kept from its last turn."""
        fraction = sum(self.sizes[j] for j in self.participants(round)) / sum(self.sizes.values())
        client = self.new_client(self.sites[i], Turn(round, self.sites[i].steps, fraction, i not in self.private))
        received = {key: value for key, value in self.state.items() if not client.keeps(key)}
        client.load_state_dict(received | self.private.get(i, {}), strict=False)
        return client.train()

    def messages(self, round: int) -> dict[int, State]:
        """For each participant, the message of the next one in a random circle."""
        circle = self.participants(round)
        if not self.shares or len(circle) < 2:
            return {}
        sent = {}
        for i in self.sites.keys() & circle:
            rng = stream(self.settings.seed, round, i, SHARE)
            with torch.no_grad():
                sent[i] = self.client(i, round).share(self.sites[i].batches(rng))
        sent = self.link.merge(sent)
        return {i: sent[other] for i, other in zip(circle, circle[1:] + circle[:1], strict=True)}

    def local_train(self, i: int, round: int, received: State) -> tuple[State, dict[str, float]]:
        """Steps 1 and 2: client i's upload, and its mean losses."""
        site, rng = self.sites[i], stream(self.settings.seed, round, i, TRAIN)
        client = self.client(i, round)
        keys = list(client.state_dict())
        client.begin({key: value.to(site.device) for key, value in received.items()})
        step = self.stepper(client)
        sums: State = {}
        for x, y in site.batches(rng):
            losses = step(x, y)
            sums = {name: sums.get(name, 0) + value for name, value in losses.items()}
            self.on_step(site, losses)
        with torch.no_grad():
            means = {name: value / site.steps for name, value in sums.items()} | client.finish()
        state = client.state_dict()
        upload = {key: state[key] for key in keys if client.uploads(key)}
        for what, values in (("loss", means), ("upload", upload)):
            if not torch.stack([value.isfinite().all() for value in values.values()]).all():
                name = next(name for name, value in values.items() if not value.isfinite().all())
                raise FloatingPointError(f"round {round + 1}, client {site.name}: non-finite {what} ({name})")
        self.private[i] = {key: state[key] for key in keys if client.keeps(key)}
        return upload, {name: value.item() for name, value in means.items()}

    def run_round(self, round: int) -> dict[str, dict[str, float]]:
        """One pass of Algorithm 2's loop. Returns each participant's mean losses, by name."""
        messages, losses = self.messages(round), {}

        def upload(i: int) -> State:
            state, losses[self.sites[i].name] = self.local_train(i, round, messages.get(i, {}))
            return state

        weights = {i: self.sizes[i] for i in sorted(self.participants(round))}
        self.state = self.state | self.link.average(weights, self.sites, upload)  # step 3
        return self.link.merge(losses)
