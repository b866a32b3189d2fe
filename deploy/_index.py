"""An open index, and the exact search of it."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deploy import _cameras
from deploy._embed import embed_all
from deploy._store import Columns, as_tensor, read_about, read_columns
from errors import UserError, some
from images import Source
from progress import say
from reid_model import TrainedModel, load_model

HELD = 2**22  # distances at once


class Match(NamedTuple):
    path: str
    distance: float
    within: bool | None  # the threshold; None until the index is calibrated
    row: int  # of the index's `vectors` and `paths`


class Index:
    """`vectors` [N, D] are mapped from the disk, and follow `paths`. A model with a network of its method's own needs
    that `method`, as `load_model` does."""

    def __init__(self, path: str | os.PathLike[str], device: str | torch.device = "cpu", method: Any = None) -> None:
        self.path = Path(path).expanduser().absolute()
        self._about = read_about(self.path)
        if not self._about["name"]:
            raise UserError(f"{self.path} is not finished. Repeat the `index` command, which goes on where it stopped.")
        self._columns = read_columns(self.path, self._about)
        self._device, self._method = device, method
        self.vectors = self._columns.get("standardised", self._columns["features"])

    def __len__(self) -> int:
        return len(self.vectors)

    @cached_property
    def model(self) -> TrainedModel:
        return load_model(self.path / "model.pt", self._device, self._method)

    @cached_property
    def paths(self) -> list[str]:
        return [os.fsdecode(path) for path in self._columns["paths"].tolist()]

    @property
    def threshold(self) -> float | None:
        calibration = self._about.get("calibration")
        return calibration["threshold"] if calibration else None

    def _embed(self, images: Sequence[Source], cameras: Sequence[str], skip_bad: bool) -> tuple[list[int], Columns]:
        """The positions of the good images, and their columns as the crops' are."""
        good, columns = embed_all(self.model, images, skip_bad)
        if known := self._about["cameras"]:
            codes = [known.index(cameras[i]) if cameras[i] in known else -1 for i in good]
            if -1 in codes:
                say(
                    f"note: {codes.count(-1):,} of {len(codes):,} images are from none of the index's cameras "
                    f"({some(known)}), so they match less well. Put each in a folder that is named for its camera."
                )
            statistics = self._columns["statistics"][codes]
            columns["features"] = _cameras.standardised(self.model, columns["features"], statistics)
        return good, columns

    def _distances(self, queries: Columns, gallery: Columns) -> Tensor:
        """[Q, G]. Rounding would swamp a small distance in float32."""
        a, b = (torch.from_numpy(side["features"]).double() for side in (queries, gallery))
        return torch.cdist(a, b).float()

    def _nearest(self, queries: Tensor, k: int) -> Tensor:
        """The rows [Q, k] of the nearest vectors. As in scoring, |g - q|^2 is |g - c|^2 - 2 (q - c) . g, less a
        constant for each query, where the centre c keeps a common offset from costing precision."""
        vectors, norms = as_tensor(self.vectors), as_tensor(self._columns["norms"])
        queries = queries - as_tensor(self._columns["centre"])
        step = max(HELD // len(queries), 1)
        best, rows = queries.new_empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
        for start in range(0, len(self), step):
            block = torch.addmm(norms[start : start + step], queries, vectors[start : start + step].T, alpha=-2)
            near = block.topk(min(k, block.shape[1]), largest=False)
            best, rows = torch.cat([best, near.values], 1), torch.cat([rows, near.indices + start], 1)
            best, order = best.topk(min(k, best.shape[1]), largest=False)
            rows = rows.gather(1, order)
        return rows

    def _search(self, people: list[Columns], top: int) -> list[list[Match]]:
        """For each person's images, the crops at the least root mean square distance: those nearest their mean."""
        means = torch.from_numpy(np.stack([person["features"].mean(0) for person in people]))
        nearest = torch.cat([self._nearest(part, top) for part in means.split(512)])
        found = []
        for person, rows in zip(people, nearest.tolist(), strict=True):
            distances = self._distances(person, {"features": self.vectors[rows]}).square().mean(0).sqrt()
            found.append([self._match(*pair) for pair in sorted(zip(distances.tolist(), rows, strict=True))])
        return found

    def _match(self, distance: float, row: int) -> Match:
        within = None if self.threshold is None else distance <= self.threshold
        return Match(os.fsdecode(self._columns["paths"][row]), distance, within, row)
