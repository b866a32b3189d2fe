"""A model's score on a domain. This is the only place that a target's images reach."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from evaluate import Distances, accuracy, cmc_map_from, euclidean, shortlisted, standardise_by_camera
from fedstyle.errors import DIVERGED, UserError, some
from fedstyle.images import Images
from fedstyle.readers.domain import Domain, Sample
from fedstyle.settings import Settings
from fedstyle.trained import TrainedModel
from fedstyle.training.domains import Loader, Split, noted, source_of
from fedstyle.training.protocols import has_no_split, random_halves
from fedstyle.training.rerank import k_reciprocal

SCORED = {"reid": ("query", "gallery"), "classification": ("test",)}  # the splits, by task
Positions = tuple[list[int], list[int]]  # of the queries and of the gallery, among a target's samples
Score = dict[str, Any]


def load_target(domain: Domain, loader: Loader, classes: Sequence[str], s: Settings) -> "Target":
    unknown = sorted({sample.label for sample in domain.splits.get("test", ())} - set(classes))
    if unknown:
        raise UserError(
            f"the classes do not match: {domain.name} has {some(unknown)}, which no source has (they have "
            f"{some(classes, 10)}). Rename the folders. If they are people, docs/data.md has the re-ID layouts."
        )
    domain, splits = loader.load(domain, *SCORED[domain.task])
    return Target(domain, splits, s)


class Target:
    """Built before training, so that a target that cannot be scored stops a run in its first seconds. Of the settings
    it reads `any_camera`, `splits`, `camera_norm`, `rerank` and `shortlist`."""

    def __init__(self, domain: Domain, splits: list[Split], s: Settings) -> None:
        self.domain, self.splits, self.s = domain, splits, s
        self.samples = [sample for split in splits for sample in split.samples]  # the queries come first
        marks = [mark for split in splits for mark in split.images.fingerprints]
        self.fingerprints = dict(zip(self.samples, marks, strict=True))
        self.duplicates: list[str] = []  # of training images
        queries = len(splits[0].samples)
        self.whole = list(range(queries)), list(range(queries, len(self.samples)))
        self.halves = random_halves(domain, s.splits) if has_no_split(domain) else []
        self.parts = self.halves or [self.whole]  # what is scored

        missing = [name for name in SCORED[domain.task] if not domain.splits[name]]
        if missing:
            raise UserError(
                f"{domain.name} has no {' or '.join(missing)} images, so it cannot be a target. Choose another."
            )
        self._check_matches()

    def leave_out(self, duplicates: Collection[Sample]) -> None:
        if not duplicates:
            return
        self.duplicates = [str(source_of(sample)) for sample in duplicates]
        note = f"left out of the score, as duplicates of training images: {some(self.duplicates)}"
        self.domain = noted(self.domain, note)
        for side in chain(*self.parts):
            side[:] = [i for i in side if self.samples[i] not in duplicates]
        self._check_matches()

    def checksum(self) -> int:
        return sum(split.checksum() for split in self.splits)

    def summary(self) -> dict[str, Any]:
        """For `result.json`."""
        return self.domain.summary() | {"duplicates": self.duplicates}

    def camera(self, sample: Sample) -> str:
        """With the camera rule off each picture counts as its own camera, so it still cannot match itself or a copy."""
        return str(self.fingerprints[sample]) if self.s.any_camera else sample.camera

    def _has_a_match(self, positions: Positions) -> bool:
        queries, gallery = ({(self.samples[i].label, self.camera(self.samples[i])) for i in side} for side in positions)
        cameras = Counter(label for label, _ in gallery)
        return any(cameras[label] > ((label, camera) in gallery) for label, camera in queries)

    def _check_matches(self) -> None:
        if self.domain.task != "reid" or all(map(self._has_a_match, self.parts)):
            return
        name, cameras = self.domain.name, self.domain.cameras()
        queried, in_gallery = ({sample.label for sample in split.samples} for split in self.splits)
        images = Counter(sample.label for sample in self.fingerprints)
        if self._has_a_match(self.whole):
            raise UserError(f"too few people of {name} are in two cameras for it to be halved. Drop --splits.")
        if not queried & in_gallery:
            raise UserError(f"no query identity of {name} is in its gallery. Both must use the same numbers.")
        if self.s.any_camera or all(images[label] == 1 for label in queried):
            raise UserError(f"no query of {name} has a second image of its identity in the gallery. Add some.")
        if len(cameras) == 1:
            cure = "All its images are from one camera, so pass --any-camera."
        elif cameras:
            cure = "Check that a person has the same identity in every camera."
        else:
            cure = "It does not say its cameras: give them by --name-pattern or in a CSV list (docs/data.md)."
        raise UserError(f"no query of {name} has a match in another camera. {cure}")

    def score(self, model: TrainedModel) -> Score:
        """In percent, with a mark for each way in which it is not the plain protocol's."""
        score = self._retrieval(model) if self.domain.task == "reid" else self._accuracy(model)
        if self.duplicates:
            score["duplicates"] = len(self.duplicates)
        return score

    def _accuracy(self, model: TrainedModel) -> Score:
        predicted, scored = model.classify(self.splits[0].images), self.whole[0]
        overall, per_class = accuracy([predicted[i] for i in scored], [self.samples[i].label for i in scored])
        return {"accuracy": 100 * overall, "per_class": {name: 100 * part for name, part in per_class.items()}}

    def _retrieval(self, model: TrainedModel) -> Score:
        s, parts = self.s, self.parts
        if model.matcher is None:
            features = [self._features(model, split) for split in self.splits]
            scores = [self._ranked(self._distances(model, features, part), part) for part in parts]
        else:
            scores = [self._ranked(matched(model, *self._images(part), s.shortlist), part) for part in parts]
        score = _averaged(scores) if self.halves else scores[0]

        if model.matcher is not None:  # 0 says that every pair was matched
            score["shortlist"] = s.shortlist if s.shortlist < len(parts[0][1]) else 0
        if s.camera_norm or s.rerank:
            score["saw_target_images"] = True
        if s.rerank:
            score["reranked"] = True
        if s.any_camera and len(self.domain.cameras()) != 1:
            score["any_camera"] = True
        return score

    def _features(self, model: TrainedModel, split: Split) -> Tensor:
        features = model.embed(split.images)
        # With room for the distances. A cosine model divides a feature by its length, and gets 0 if that overflows.
        squares = 16 * torch.linalg.vector_norm(features, dim=1).square()
        if not squares.isfinite().all() or (model.spec.cosine and not squares.all()):
            raise UserError(DIVERGED)
        return features

    def _distances(self, model: TrainedModel, features: list[Tensor], positions: Positions) -> Distances:
        """They are made without the identities."""
        query, gallery = features
        if self.halves or self.duplicates:
            query, gallery = (torch.cat(features)[side] for side in positions)
        if self.s.camera_norm:
            recorded = [self.samples[i].camera for side in positions for i in side]
            standardised = standardise_by_camera(torch.cat([query, gallery]), recorded)
            query, gallery = model.spec.scaled(standardised).split([len(query), len(gallery)])
        return k_reciprocal(query, gallery) if self.s.rerank else euclidean(query, gallery)

    def _images(self, positions: Positions) -> tuple[Images, Images]:
        query, gallery = (split.images for split in self.splits)
        if self.halves or self.duplicates:
            sides = ([source_of(self.samples[i]) for i in side] for side in positions)
            query, gallery = [Images(side, query.size, query.workers, query.centre_crop) for side in sides]
        return query, gallery

    def _ranked(self, distances: Distances, positions: Positions) -> Score:
        labels = [[self.samples[i].label for i in side] for side in positions]
        cameras = [[self.camera(self.samples[i]) for i in side] for side in positions]
        found = cmc_map_from(distances, labels[0], labels[1], cameras[0], cameras[1])
        ranks = {f"rank{k}": 100 * float(found.cmc[k - 1]) for k in (1, 5, 10)}
        return {"mAP": 100 * found.mAP, **ranks, "mINP": 100 * found.mINP, "skipped_queries": found.skipped}


def matched(model: TrainedModel, queries: Images, gallery: Images, shortlist: int) -> Distances:
    """By the model's matcher, of every pair if `shortlist` is 0."""

    def finite(values: Tensor) -> Tensor:
        if not values.sum(1).isfinite().all():
            raise UserError(DIVERGED)
        return values

    if not 0 < shortlist < len(gallery):
        scores = finite(model.match(queries, gallery))
        return lambda rows: -scores[rows]
    vectors = finite(model.embed(queries)), finite(model.embed(gallery))
    return shortlisted(*vectors, lambda lists: finite(model.match(queries, gallery, lists)), shortlist)


def _averaged(scores: list[Score]) -> Score:
    """The random splits' mean, their sample standard deviation, and each one's own scores."""
    values = {name: [score[name] for score in scores] for name in scores[0]}
    skipped = sum(values.pop("skipped_queries"))
    spread = {name: stdev(each) for name, each in values.items() if len(each) > 1}
    means = {name: fmean(each) for name, each in values.items()}
    return means | {"skipped_queries": skipped, "std": spread, "splits": scores}


def describe(score: Score) -> str:
    """The figures, and each mark in words."""
    names = {"accuracy": "accuracy", "mAP": "mAP", "rank1": "rank-1", "rank5": "rank-5", "rank10": "rank-10"}
    spread = {name: f" +- {value:.1f}" for name, value in score.get("std", {}).items()}
    figures = [f"{shown} {score[name]:.1f}{spread.get(name, '')}" for name, shown in names.items() if name in score]

    marks = []
    if score.get("seen"):
        marks.append("seen: the model was trained on this domain")
    if spread:
        marks.append(f"mean and standard deviation over {len(score['splits'])} random splits")
    elif "splits" in score:
        marks.append("one random split")
    if score.get("skipped_queries"):
        marks.append(f"{score['skipped_queries']:,} queries have no match and are left out")
    if score.get("duplicates"):
        marks.append(f"duplicates of training images left out: {score['duplicates']:,}")
    if score.get("any_camera"):
        marks.append("--any-camera: matches from the query's own camera count")
    if score.get("saw_target_images"):
        how = "re-ranked" if score.get("reranked") else "standardised per camera"
        marks.append(f"{how}, so it has seen the target's unlabelled images")
    if score.get("shortlist"):
        marks.append(f"shortlists of {score['shortlist']:,} were matched")
    return "  ".join(figures + [f"({mark})" for mark in marks])
