"""Many images through a trained model: faster than its own `embed` on a CPU, with progress, and past bad files."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor

from augment import to_input
from deploy._layers import for_cpu
from deploy._store import Columns
from errors import DIVERGED, UserError, some
from images import Images, Source, ahead
from progress import say
from reid_model import TrainedModel

CPU_BATCH_PIXELS = 8 * 256 * 128  # a larger batch's maps fall out of the processor's cache


def shown(name: str) -> str:
    """With escapes for bytes that are not UTF-8, and for what would break a line, reverse it or steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], name)


def batches(count: int, size: int, doing: str) -> Iterator[range]:
    """range(count) in pieces, with progress: one live line on a terminal, and plain lines elsewhere."""
    live = sys.stderr.isatty()
    started = last = time.monotonic()
    for done in range(0, count, size):
        if done and time.monotonic() - last > (0.5 if live else 15):
            last = time.monotonic()
            left = timedelta(seconds=round((last - started) * (count - done) / done))
            print(
                f"{doing} {done:,}/{count:,} | {left} left  ", end="\r" if live else "\n", file=sys.stderr, flush=True
            )
        yield range(done, min(done + size, count))


@torch.no_grad()
def describe(model: TrainedModel, pixels: Tensor) -> Columns:
    """Of uint8 images [B, H, W, 3]. For a matcher the pixels are kept, as its tokens can be eight times as large."""
    features = model(to_input(pixels.to(next(model.parameters()).device)))
    lengths = features.norm(dim=1)  # a cosine model divides by a length, and gets 0 if that overflows
    if not (16 * lengths.square()).isfinite().all() or (model.spec.cosine and not lengths.all()):
        raise UserError(DIVERGED)
    return {"features": features.cpu().numpy()} | ({"pixels": pixels.numpy()} if model.spec.matcher else {})


def embedded(model: TrainedModel, sources: Sequence[Source], skip_bad: bool) -> Iterator[tuple[list[int], Columns]]:
    """Each batch's positions in `sources`, and its columns. A bad image is named at once, and refused at the end."""
    size = 64
    if next(model.parameters()).is_cpu:
        size = min(size, max(CPU_BATCH_PIXELS // (model.spec.size[0] * model.spec.size[1]), 1))
        model = for_cpu(model) if len(sources) > size else model

    def load(positions: range) -> tuple[list[int], np.ndarray, dict[int, str]]:
        images = Images([sources[i] for i in positions], model.spec.size, centre_crop=model.spec.centre_crop)
        problems = images.load(2**40)
        return [i for place, i in enumerate(positions) if place not in problems], images.cache, problems

    bad = []
    for good, pixels, problems in ahead(load, batches(len(sources), size, "embedding"), torch.get_num_threads()):
        for problem in problems.values():
            bad.append(shown(problem))
            say(f"bad image: {bad[-1]}")
        if good:
            yield good, describe(model, torch.from_numpy(pixels))
    if bad and not skip_bad:
        raise UserError(f"cannot use {some(bad, 3)}. Correct that, or pass --skip-bad to go on without bad images.")


def embed_all(model: TrainedModel, sources: Sequence[Source], skip_bad: bool) -> tuple[list[int], Columns]:
    parts = list(embedded(model, sources, skip_bad))
    if not parts:
        raise UserError("there is no image that can be read. Give at least one.")
    columns = {name: np.concatenate([part[name] for _, part in parts]) for name in parts[0][1]}
    return [i for positions, _ in parts for i in positions], columns
