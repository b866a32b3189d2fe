"""Scores: CMC and mAP for re-ID, by the Market-1501 protocol, and accuracy for classification.

>>> score = cmc_map([[0.0]], [[1.0], [2.0], [3.0]], [7], [8, 7, 9], [1], [2, 2, 2])
>>> score.mAP, score.cmc[:2].tolist(), score.skipped
(0.5, [0.0, 1.0], 0)
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**25  # distances held at once: 128 MB in fp32


class Retrieval(NamedTuple):
    mAP: float
    cmc: np.ndarray  # cmc[k] is rank-(k + 1); there are at least 20, however small the gallery
    skipped: int  # queries with no match in the gallery, which count in neither score


def _array(values: Any) -> np.ndarray:
    return (values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)).reshape(-1)


def _tensor(values: Any) -> Tensor:
    return (
        values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.require(values, requirements=["C", "W"]))
    )


def _codes(what: str, of_queries: Any, of_gallery: Any, query: Tensor, gallery: Tensor) -> tuple[Tensor, Tensor]:
    """Labels of any type, as integers."""
    a, b = _array(of_queries), _array(of_gallery)
    if (len(a), len(b)) != (len(query), len(gallery)):
        raise ValueError(f"{len(query)} queries and {len(gallery)} gallery images, but {len(a)} and {len(b)} {what}")
    codes = torch.from_numpy(np.unique(np.concatenate([a, b]), return_inverse=True)[1]).to(gallery.device)
    return codes[: len(a)], codes[len(a) :]


def _twins(gallery: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that repeat an earlier one, and those earlier ones. A matrix product may round two equal columns
    differently, which would break their tie by file order."""
    bits = gallery.view(torch.int32)
    salt = torch.randint(2**30, bits.shape[1:], dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    salt = (2 * salt + 1).to(bits.device)
    hashes = torch.cat([(block * salt).sum(1) for block in bits.split(256)])
    _, first, group = np.unique(_array(hashes), return_index=True, return_inverse=True)
    original = torch.from_numpy(first[group]).to(gallery.device)
    suspects = (original != torch.arange(len(gallery), device=gallery.device)).nonzero()[:, 0]
    twins = torch.cat([rows[(gallery[rows] == gallery[original[rows]]).all(1)] for rows in suspects.split(256)])
    return twins, original[twins]


def _sorted_rows(x: Tensor) -> Tensor:
    if x.device.type != "cpu":
        return x.sort(1).values
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # numpy sorts in place, with no indices to carry
        list(pool.map(lambda rows: rows.numpy().sort(1), x.chunk(torch.get_num_threads())))
    return x


def cmc_map(
    query_features: Any, gallery_features: Any, query_ids: Any, gallery_ids: Any, query_cams: Any, gallery_cams: Any
) -> Retrieval:
    """Rank the gallery for each query by Euclidean distance. Takes tensors or arrays, and returns fractions.

    Gallery images with the query's identity and camera are ignored. Average precision is the mean of the
    precisions at the hits, not interpolated. A match ranks behind every wrong image at the same distance.
    """
    query, gallery = _tensor(query_features), _tensor(gallery_features)
    if query.ndim != 2 or gallery.ndim != 2 or query.shape[1] != gallery.shape[1] or not len(query) * len(gallery):
        raise ValueError(f"features must be [Q, D] and [G, D], not {list(query.shape)} and {list(gallery.shape)}")
    dtype = torch.float64 if gallery.dtype == torch.float64 else torch.float32
    gallery = gallery.to(dtype).contiguous()
    query = query.to(gallery)
    query_ids, gallery_ids = _codes("identities", query_ids, gallery_ids, query, gallery)
    query_cams, gallery_cams = _codes("cameras", query_cams, gallery_cams, query, gallery)

    # Distances are taken about a centre among the features, so that a large common offset costs little precision.
    sample = gallery[:: max(len(gallery) // 64, 1)]
    centre = sample.sort(0).values[(len(sample) - 1) // 2]  # the median; torch's own has no deterministic CUDA form
    norms = torch.cat([(block - centre).square_().sum(1) for block in gallery.split(256)])
    if not (norms.isfinite().all() and query.sum(1).isfinite().all()):
        raise ValueError("the features hold NaN or infinite values")
    twins, originals = _twins(gallery)
    sorted_ids, by_id = gallery_ids.sort()
    start, stop = torch.searchsorted(sorted_ids, query_ids), torch.searchsorted(sorted_ids, query_ids, right=True)

    # A distance to the query's own identity brings several indices with it, so many of those shorten the chunk.
    rows = min(max(CHUNK_ELEMENTS // max(len(gallery), 32 * int((stop - start).max())), 1), 1024, len(query))
    buffer = gallery.new_empty(rows, len(gallery))
    precision_sum, first_hits = 0.0, []
    for chunk in torch.arange(len(query), device=gallery.device)[stop > start].split(rows):
        if not len(chunk):
            break
        # The squared distance, less a constant for each query: [rows, G]
        distance = torch.addmm(norms, query[chunk] - centre, gallery.T, alpha=-2, out=buffer[: len(chunk)])
        distance[:, twins] = distance[:, originals]
        slots = start[chunk, None] + torch.arange(int((stop - start)[chunk].max()), device=gallery.device)
        own = by_id[torch.minimum(slots, stop[chunk, None] - 1)]  # the query's identity, padded with repeats
        is_match = (slots < stop[chunk, None]) & (gallery_cams[own] != query_cams[chunk, None])
        matches = distance.gather(1, own).masked_fill_(~is_match, torch.inf).sort(1).values
        wrong_ahead = torch.searchsorted(_sorted_rows(distance.scatter_(1, own, torch.inf)), matches, right=True)

        counts = _array(is_match.sum(1))
        hits = np.arange(1, own.shape[1] + 1)
        ranks = (hits + wrong_ahead.cpu().numpy())[counts > 0]
        counts = counts[counts > 0, None]
        precision_sum += float((hits / ranks * (hits <= counts) / counts).sum())
        first_hits += (ranks[:, 0] - 1).tolist()

    if not first_hits:
        raise ValueError("no query has a match in the gallery from another camera")
    cmc = np.bincount(first_hits, minlength=max(len(gallery), 20)).cumsum() / len(first_hits)
    return Retrieval(precision_sum / len(first_hits), cmc, len(query) - len(first_hits))


def standardise_by_camera(features: Tensor, cameras: Any, prior: float = 10.0) -> Tensor:
    """Give each camera's features [N, D] zero mean and the variance of all of them. Unit variance would turn the
    dimensions that a model has silenced into noise as loud as the rest.

    This uses the unlabelled images being searched, so a score with it is not domain generalization. A camera counts
    `prior` images of the overall statistics among its own, or one with a single image would lose it."""
    codes = torch.from_numpy(np.unique(_array(cameras), return_inverse=True)[1]).to(features.device)
    overall_var, overall_mean = torch.var_mean(features, 0, correction=0)
    result = torch.empty_like(features)
    for camera in codes.unique():
        own = features[codes == camera]
        mean = (own.sum(0) + prior * overall_mean) / (len(own) + prior)
        var = ((own - mean).square().sum(0) + prior * overall_var) / (len(own) + prior)
        result[codes == camera] = (own - mean) * (overall_var / (var + 1e-12)).sqrt()
    return result


def accuracy(predictions: Any, labels: Any) -> tuple[float, dict[Any, float]]:
    """The fraction of right predictions: overall, and for each label that occurs."""
    predictions, labels = _array(predictions), _array(labels)
    if len(predictions) != len(labels) or not len(labels):
        raise ValueError(f"{len(predictions)} predictions for {len(labels)} labels")
    right = predictions == labels
    return float(right.mean()), {label: float(right[labels == label].mean()) for label in np.unique(labels).tolist()}
