"""Image files to uint8 pixels: decoded once while they fit in memory, and streamed by worker threads beyond that."""

import os
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from errors import UserError

MAX_PIXELS = 50_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
Source = str | os.PathLike[str] | Image.Image
A = TypeVar("A")
B = TypeVar("B")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the stricter limit


def as_rgb(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    if image.width * image.height > MAX_PIXELS:  # known from the header, before any decoding
        raise Image.DecompressionBombError
    if image.getexif().get(0x0112, 1) != 1:
        image = ImageOps.exif_transpose(image)
    # Pillow would clip 16-bit greys to white.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC))


def decode(source: Source, size: tuple[int, int]) -> np.ndarray:
    """An upright RGB image, resized: uint8 [H, W, 3]."""
    try:
        if isinstance(source, Image.Image):
            return as_rgb(source, size)
        with Image.open(source, formats=FORMATS) as image:
            return as_rgb(image, size)
    except Image.DecompressionBombError as error:
        raise UserError(f"{source} (over the limit of {MAX_PIXELS:,} pixels)") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else getattr(error, "strerror", None)
        raise UserError(f"{source} (unreadable: {reason or error})") from error


def ahead(function: Callable[[A], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """map(function, items), with worker threads a few items ahead. Pillow decodes without holding the GIL."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Images:
    """Images at one size. The first `len(cache)` are held decoded; `read` decodes the others when asked."""

    def __init__(self, sources: Sequence[Source], size: tuple[int, int], workers: int = 1) -> None:
        self.sources, self.size, self.workers = list(sources), size, workers
        self.cache = np.empty((0, *size, 3), np.uint8)
        self.checksum = 0  # of all pixels, once loaded

    def __len__(self) -> int:
        return len(self.sources)

    def load(self, max_bytes: float) -> dict[int, str]:
        """Decode every image and keep what fits. Unreadable ones are removed, and returned as position: problem."""

        def attempt(source: Source) -> np.ndarray | str:
            try:
                return decode(source, self.size)
            except UserError as error:
                return str(error)

        cache = np.empty((min(len(self), int(max_bytes // (3 * self.size[0] * self.size[1]))), *self.size, 3), np.uint8)
        bad: dict[int, str] = {}
        chunks = (self.sources[i : i + 64] for i in range(0, len(self), 64))
        decoded = ahead(lambda chunk: [attempt(source) for source in chunk], chunks, self.workers)
        for position, pixels in enumerate(pixels for chunk in decoded for pixels in chunk):
            if isinstance(pixels, str):
                bad[position] = pixels
                continue
            self.checksum = zlib.crc32(pixels.data, self.checksum)
            if position - len(bad) < len(cache):
                cache[position - len(bad)] = pixels
        self.sources = [source for position, source in enumerate(self.sources) if position not in bad]
        self.cache = cache[: len(self)]
        return bad

    def __getitem__(self, i: int) -> np.ndarray:
        return self.cache[i] if i < len(self.cache) else decode(self.sources[i], self.size)

    @property
    def streamed(self) -> bool:
        return len(self.cache) < len(self)

    def read(self, positions: Iterable[int]) -> Tensor:
        return torch.from_numpy(np.stack([self[i] for i in positions]))
