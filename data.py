"""Labelled images to batches: decode once, split among clients, sample."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from augment import Augment
from domain import Domain, Sample, natural
from errors import UserError, some
from images import Images, ahead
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
        self.bytes_left, self.skip_bad = settings.cache_gb * 1e9, settings.skip_bad

    def load(self, domain: Domain, split: str) -> Split:
        """Bad images leave the domain, and are listed in `domain.unreadable`."""
        samples = domain.splits[split]
        images = Images([sample.path for sample in samples], self.size, self.workers)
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
    labels: np.ndarray, cameras: np.ndarray, identities: int, instances: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Endless batches of `identities` x `instances` rows. After a random first image, an identity's others come
    from other cameras where it has any. Images repeat only when there are too few."""
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)

    def draw(rows: np.ndarray) -> list[int]:
        first = rows[rng.integers(len(rows))]
        others = next(pool for pool in (rows[cameras[rows] != cameras[first]], rows[rows != first], rows) if len(pool))
        return [first, *np.resize(rng.permutation(others), instances - 1)]

    for chosen in shuffled_batches(len(groups), identities, rng):
        yield np.concatenate([draw(groups[i]) for i in chosen])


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
        self.labels, self.classes = table[:, LABEL], classes
        if s.task == "reid":  # identities of different sources are different people
            identities, self.labels = np.unique(table[:, [SOURCE, LABEL]], axis=0, return_inverse=True)
            self.labels, self.classes = self.labels.reshape(-1), len(identities)
            if self.classes < s.batch_size // s.instances:
                raise UserError(
                    f"{name} has {self.classes} identities, but a batch of {s.batch_size} needs "
                    f"{s.batch_size // s.instances}. Lower --batch-size, raise --instances, or use fewer --clients."
                )
        elif len(table) < 2:
            raise UserError(f"{name} would have {len(table)} images, and needs two. Use fewer --clients.")
        self.steps = s.steps(len(table))
        pad = round(10 * s.size[0] / 256) if s.pad is None else s.pad
        self.augment = Augment(s.flip, pad, s.translate, s.jitter, s.erase, s.pad_edge)

    def __len__(self) -> int:
        return len(self.table)

    def read(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        pixels = np.stack([self.stores[source][position] for source, position in self.table[rows, :LABEL].tolist()])
        return torch.from_numpy(pixels), torch.from_numpy(self.labels[rows])

    def batches(self, rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """One turn's augmented images and labels, on the device."""
        s, stores = self.settings, list(self.stores.values())
        if s.task == "reid":
            rows = identity_batches(self.labels, self.table[:, CAMERA], s.batch_size // s.instances, s.instances, rng)
        else:
            rows = shuffled_batches(len(self), s.batch_size, rng)
        rows = islice(rows, self.steps)
        streamed = any(store.streamed for store in stores)
        for pixels, labels in ahead(self.read, rows, stores[0].workers) if streamed else map(self.read, rows):
            yield self.augment(to_device(pixels, self.device)), to_device(labels, self.device)


def table_of(source: int, samples: Sequence[Sample], classes: Sequence[str]) -> np.ndarray:
    """[images, 4]. Without `classes`, the labels are the source's own identities."""
    numbers = {name: i for i, name in enumerate(classes or sorted({sample.label for sample in samples}, key=natural))}
    cameras = {name: i for i, name in enumerate(sorted({sample.camera for sample in samples}))}
    rows = [(source, i, numbers[sample.label], cameras[sample.camera]) for i, sample in enumerate(samples)]
    return np.array(rows, np.int64).reshape(-1, 4)


def sources_of_clients(clients: int, sources: int) -> list[int]:
    """In the single-domain partition, each client's source. The first sources take any clients left over."""
    return sorted(i % sources for i in range(clients))


def dirichlet_counts(sizes: Sequence[int], clients: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """[sources, clients]: how many items of each source each client gets. No client has under a quarter of an equal
    share: one that falls short takes from the largest."""
    counts = np.stack([rng.multinomial(size, rng.dirichlet([alpha] * clients)) for size in sizes])
    while (totals := counts.sum(0)).min() < min(math.ceil(sum(sizes) / clients / 4), sum(sizes) // clients):
        source = counts[:, totals.argmax()].argmax()
        counts[source, totals.argmax()] -= 1
        counts[source, totals.argmin()] += 1
    return counts


def partition(tables: dict[int, np.ndarray], s: Settings) -> dict[int, np.ndarray]:
    """The table of each client that the given sources make up. Re-ID sources are cut by identity."""
    items = {i: table[:, LABEL if s.task == "reid" else POSITION] for i, table in tables.items()}
    sizes = {i: len(np.unique(column)) for i, column in items.items()}
    if s.partition == "multi":
        counts = dirichlet_counts(list(sizes.values()), s.clients, s.dirichlet, np.random.default_rng([s.seed, 0, 1]))
        owners = {i: np.repeat(np.arange(s.clients), row) for i, row in zip(tables, counts, strict=True)}
        clients = list(range(s.clients))
    else:
        source_of = np.array(sources_of_clients(s.clients, len(s.sources)))
        owners = {i: np.resize(np.flatnonzero(source_of == i), sizes[i]) for i in tables}
        clients = np.flatnonzero(np.isin(source_of, list(tables))).tolist()
    rows = np.concatenate(list(tables.values()))
    owner = np.concatenate([np.random.default_rng([s.seed, i, 2]).permutation(owners[i])[items[i]] for i in tables])
    return {client: rows[owner == client] for client in clients}
