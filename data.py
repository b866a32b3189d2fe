"""Labelled images to batches: decode once, split among clients, sample.

The samplers need only numpy, and the file only `augment.py` beside it. `Loader` alone touches files.

>>> import numpy as np
>>> labels, cameras = np.arange(24) // 4, np.arange(24) % 2
>>> len(next(identity_batches(labels, cameras, 2, 4, np.random.default_rng(0))))
8
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from augment import Augment

if TYPE_CHECKING:
    from domain import Domain, Sample
    from images import Images
    from settings import Settings

SOURCE, POSITION, LABEL, CAMERA = range(4)  # the columns of a table of images


@dataclass
class Split:
    """The readable images of one split of a domain."""

    samples: list[Sample]
    images: Images

    def checksum(self) -> int:
        """Changes with any pixel, label or camera, but not when the files are moved."""
        return zlib.crc32(repr([sample[1:] for sample in self.samples]).encode(), self.images.checksum)


class Loader:
    """Decodes splits into one memory budget, first come first served."""

    def __init__(self, settings: Settings, size: tuple[int, int]) -> None:
        self.size, self.workers = size, settings.workers or min(torch.get_num_threads(), 16)
        self.bytes_left, self.skip_bad = min(settings.cache_gb, 1e9) * 1e9, settings.skip_bad
        self.centre_crop = settings.centre_crop

    def load(self, domain: Domain, split: str) -> Split:
        """Bad images leave the domain, and are listed in `domain.unreadable`."""
        from errors import UserError, some
        from images import Images

        samples, crop = domain.splits[split], self.centre_crop and split != "train"
        images = Images([sample.path for sample in samples], self.size, self.workers, crop)
        bad = images.load(self.bytes_left)
        self.bytes_left -= images.cache.nbytes
        if bad and not self.skip_bad:
            raise UserError(
                f"{domain.name} has {len(bad):,} bad {split} images: {some(bad.values())}. "
                "Replace them, or pass --skip-bad to go on without them. --check lists them all."
            )
        domain.unreadable = list(dict.fromkeys([*domain.unreadable, *bad.values()]))  # splits may share images
        domain.splits[split] = [sample for position, sample in enumerate(samples) if position not in bad]
        return Split(domain.splits[split], images)


def identity_batches(
    labels: np.ndarray,
    cameras: np.ndarray,
    identities: int,
    instances: int,
    rng: np.random.Generator,
    chosen: Iterable[Iterable[int]] | None = None,
) -> Iterator[np.ndarray]:
    """Endless batches of `identities` x `instances` rows. After a random first image, an identity's others come
    from other cameras where it has any. Images repeat only when there are too few. `chosen` gives each batch's
    identities, numbered from 0 in sorted order; by default they are drawn epoch by epoch."""
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)

    def draw(rows: np.ndarray) -> list[int]:
        first = rows[rng.integers(len(rows))]
        others = next(pool for pool in (rows[cameras[rows] != cameras[first]], rows[rows != first], rows) if len(pool))
        return [first, *np.resize(rng.permutation(others), instances - 1)]

    for people in shuffled_batches(len(groups), identities, rng) if chosen is None else chosen:
        yield np.concatenate([draw(groups[i]) for i in people])


def shuffled_batches(count: int, batch_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Endless epochs of equal batches. What is left over sits that epoch out, so no batch is ever of one."""
    batch_size = min(batch_size, count)
    while True:
        yield from rng.permutation(count)[: count - count % batch_size].reshape(-1, batch_size)


@cache
def copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """On CUDA the copy is from pinned memory and on its own stream, so it overlaps the step before."""
    if device.type != "cuda":
        return x.to(device)
    with torch.cuda.stream(copy_stream(device)):
        x = x.pin_memory().to(device, non_blocking=True)
    torch.cuda.current_stream(device).wait_stream(copy_stream(device))
    x.record_stream(torch.cuda.current_stream(device))
    return x


class Site:
    """One client's images: rows of a table, which point into the stores of the sources."""

    def __init__(
        self, name: str, table: np.ndarray, stores: dict[int, Images], classes: int, s: Settings, device: torch.device
    ) -> None:
        self.name, self.table, self.stores, self.settings, self.device = name, table, stores, s, device
        self.labels, self.cameras, self.classes = table[:, LABEL], table[:, CAMERA], classes
        if s.task == "reid":  # identities of different sources are different people
            identities, self.labels = np.unique(table[:, [SOURCE, LABEL]], axis=0, return_inverse=True)
            self.labels, self.classes = self.labels.reshape(-1), len(identities)
        if problem := self.too_small():
            from errors import UserError

            raise UserError(problem)
        self.steps = s.steps(len(table))
        pad = round(10 * s.size[0] / 256) if s.pad is None else s.pad
        self.augment = Augment(s.flip, pad, s.translate, s.jitter, s.erase, s.pad_edge)

    def __len__(self) -> int:
        return len(self.table)

    def too_small(self) -> str | None:
        s = self.settings
        if s.task == "reid" and self.classes < s.batch_size // s.instances:
            return (
                f"{self.name} has {self.classes} identities, but a batch of {s.batch_size} needs "
                f"{s.batch_size // s.instances}. Lower --batch-size, raise --instances, or use fewer --clients."
            )
        if len(self) < 2:
            return f"{self.name} would have {len(self)} images, and needs two. Use fewer --clients."
        return None

    def read(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        pixels = np.stack([self.stores[source][position] for source, position in self.table[rows, :LABEL].tolist()])
        return torch.from_numpy(pixels), torch.from_numpy(self.labels[rows])

    def rows(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """The task's endless batches, as rows of `labels` and `cameras`."""
        s = self.settings
        if s.task == "reid":
            return identity_batches(self.labels, self.cameras, s.batch_size // s.instances, s.instances, rng)
        return shuffled_batches(len(self), s.batch_size, rng)

    def batches(
        self, rng: np.random.Generator, rows: Iterable[np.ndarray] | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """One turn's augmented images and labels, on the device. A method's own `rows` are asked for only as each step
        needs them, so they may depend on the steps before."""
        chosen = islice(self.rows(rng) if rows is None else rows, self.steps)
        read: Iterable[tuple[Tensor, Tensor]] = map(self.read, chosen)
        if rows is None and (
            streamed := [store for store in self.stores.values() if getattr(store, "streamed", False)]
        ):
            from images import ahead

            read = ahead(self.read, chosen, streamed[0].workers)
        for pixels, labels in read:
            yield self.augment(to_device(pixels, self.device)), to_device(labels, self.device)


def table_of(source: int, samples: Sequence[Sample], classes: Sequence[str]) -> np.ndarray:
    """[images, 4]. Without `classes`, the labels are the source's own identities."""
    from domain import natural

    numbers = {name: i for i, name in enumerate(classes or sorted({sample.label for sample in samples}, key=natural))}
    cameras = {name: i for i, name in enumerate(sorted({sample.camera for sample in samples}))}
    rows = [(source, i, numbers[sample.label], cameras[sample.camera]) for i, sample in enumerate(samples)]
    return np.array(rows, np.int64).reshape(-1, 4)


def sources_of_clients(clients: int, sources: int) -> list[int]:
    """In the single-domain partition, each client's source. The first sources take any clients left over."""
    return sorted(i % sources for i in range(clients))


def dirichlet_counts(
    sizes: Sequence[int], clients: int, alpha: float, rng: np.random.Generator, cap: bool = False
) -> np.ndarray:
    """[sources, clients]: how many items of each source each client gets. No client has under a quarter of an equal
    share: one that falls short takes from the largest. With `cap`, one that holds an equal share gets no more."""
    counts = np.zeros((len(sizes), clients), np.int64)
    for source, size in enumerate(sizes):
        takers = counts.sum(0) < sum(sizes) / clients if cap else np.ones(clients, bool)
        counts[source, takers] = rng.multinomial(size, rng.dirichlet([alpha] * takers.sum()))
    while (totals := counts.sum(0)).min() < min(math.ceil(sum(sizes) / clients / 4), sum(sizes) // clients):
        source = int(counts[:, totals.argmax()].argmax())
        counts[source, totals.argmax()] -= 1
        counts[source, totals.argmin()] += 1
    return counts


def partition(tables: dict[int, np.ndarray], s: Settings) -> dict[int, np.ndarray]:
    """The table of each client that the given sources make up. Re-ID sources are cut by identity."""
    if not tables:  # a server's, whose sources are at the sites
        return {}
    if s.partition == "label":  # the sources are pooled, and each class is spread as a source is under `multi`
        rows = np.concatenate(list(tables.values()))
        tables = {int(label): rows[rows[:, LABEL] == label] for label in np.unique(rows[:, LABEL])}
    items = {i: table[:, LABEL] if s.task == "reid" else np.arange(len(table)) for i, table in tables.items()}
    sizes = {i: len(np.unique(column)) for i, column in items.items()}
    if s.partition != "single":
        counts = dirichlet_counts(
            list(sizes.values()), s.clients, s.dirichlet, np.random.default_rng([s.seed, 0, 1]), s.dirichlet_cap
        )
        owners = {i: np.repeat(np.arange(s.clients), row) for i, row in zip(tables, counts, strict=True)}
        clients = list(range(s.clients))
    else:
        source_of = np.array(sources_of_clients(s.clients, len(s.sources)))
        owners = {i: np.resize(np.flatnonzero(source_of == i), sizes[i]) for i in tables}
        clients = np.flatnonzero(np.isin(source_of, list(tables))).tolist()
    rows = np.concatenate(list(tables.values()))
    owner = np.concatenate([np.random.default_rng([s.seed, i, 2]).permutation(owners[i])[items[i]] for i in tables])
    return {client: rows[owner == client] for client in clients}
