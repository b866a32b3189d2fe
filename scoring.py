"""A model's score on a domain. This is the only place that a target's images reach."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from data import Loader
from domain import Domain, Sample
from errors import UserError, some
from evaluate import accuracy, cmc_map
from reid_model import TrainedModel


def split_for_validation(domain: Domain) -> None:
    """Make a held-out source with no test split scorable: an identity's first image in each camera is a query."""
    firsts = {sample[1:]: sample for sample in reversed(domain.splits["train"])}
    domain.splits |= {"query": list(firsts.values())[::-1], "gallery": domain.splits["train"]}
    domain.notes.append("it has no test split, so its training identities, which this run never sees, are scored")


class Target:
    """Built before training, so that a target that cannot be scored stops a run in its first seconds."""

    def __init__(self, domain: Domain, loader: Loader, classes: Sequence[str], any_camera: bool) -> None:
        self.domain, self.any_camera = domain, any_camera
        self.pixels: dict[str, str] = {}  # each file's checksum
        names = ("query", "gallery") if domain.task == "reid" else ("test",)
        self.check(names, classes)
        self.splits = [loader.load(domain, name) for name in names]
        if any_camera:
            self.pixels = {
                sample.path: str(zlib.crc32(split.images[i].data))
                for split in self.splits
                for i, sample in enumerate(split.samples)
            }
        if domain.unreadable or any_camera:
            self.check(names, classes)

    def check(self, names: Sequence[str], classes: Sequence[str]) -> None:
        domain = self.domain
        if missing := [name for name in names if not domain.splits[name]]:
            raise UserError(
                f"{domain.name} has no {' or '.join(missing)} images, so it cannot be a target. Choose another."
            )
        if domain.task != "reid":
            if unknown := sorted({sample.label for sample in domain.splits["test"]} - set(classes)):
                raise UserError(
                    f"the classes do not match: {domain.name} has {some(unknown)}, which no source has (they have "
                    f"{some(classes, 10)}). Rename the folders; if they are people, pass --task reid."
                )
            return
        query, gallery = (domain.splits[name] for name in names)
        images = Counter(sample.label for sample in gallery)
        ignored = Counter((sample.label, self.camera(sample)) for sample in gallery)
        if not any(images[sample.label] for sample in query):
            raise UserError(f"no query identity of {domain.name} is in its gallery. Both must use the same numbers.")
        if not any(images[sample.label] > ignored[sample.label, self.camera(sample)] for sample in query):
            if self.any_camera:
                raise UserError(f"no query of {domain.name} has a second image of its identity in the gallery")
            raise UserError(
                f"no query of {domain.name} has a match in another camera. For single-camera data, pass --any-camera."
            )

    def camera(self, sample: Sample) -> str:
        """With the camera rule off each picture counts as its own camera, so it still cannot match itself or a copy."""
        return self.pixels.get(sample.path, sample.path) if self.any_camera else sample.camera

    def score(self, model: TrainedModel) -> dict[str, Any]:
        """In percent."""
        labels = [[sample.label for sample in split.samples] for split in self.splits]
        if self.domain.task != "reid":
            overall, per_class = accuracy(model.classify(self.splits[0].images), labels[0])
            return {"accuracy": 100 * overall, "per_class": {name: 100 * part for name, part in per_class.items()}}
        query, gallery = (model.embed(split.images) for split in self.splits)
        if not (query.sum().isfinite() and gallery.sum().isfinite()):
            raise UserError(
                "the model gives non-finite features, so its training diverged. Train it with a lower --lr."
            )
        cameras = [[self.camera(sample) for sample in split.samples] for split in self.splits]
        found = cmc_map(query, gallery, labels[0], labels[1], cameras[0], cameras[1])
        ranks = {f"rank{k}": 100 * float(found.cmc[k - 1]) for k in (1, 5, 10)}
        return {"mAP": 100 * found.mAP, **ranks, "skipped_queries": found.skipped}


def describe(score: dict[str, Any]) -> str:
    if "accuracy" in score:
        return f"accuracy {score['accuracy']:.1f}"
    skipped = (
        f"  ({score['skipped_queries']:,} queries have no match and are left out)" if score["skipped_queries"] else ""
    )
    return "mAP {mAP:.1f}  rank-1 {rank1:.1f}  rank-5 {rank5:.1f}  rank-10 {rank10:.1f}".format(**score) + skipped
