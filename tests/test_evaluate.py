import numpy as np
import pytest
import torch

import evaluate
from evaluate import accuracy, cmc_map


def naive(query, gallery, query_ids, gallery_ids, query_cams, gallery_cams):
    precisions, firsts = [], []
    for feature, identity, camera in zip(query, query_ids, query_cams, strict=True):
        others = zip(gallery, gallery_ids, gallery_cams, strict=True)
        ranked = sorted(
            (((feature - g) ** 2).sum(), i == identity) for g, i, c in others if (i, c) != (identity, camera)
        )
        if ranks := [rank for rank, (_, right) in enumerate(ranked, 1) if right]:
            precisions.append(np.mean([hit / rank for hit, rank in enumerate(ranks, 1)]))
            firsts.append(ranks[0])
    return np.mean(precisions), [np.mean(np.array(firsts) <= k) for k in range(1, 21)], len(query) - len(firsts)


@pytest.mark.parametrize("seed", range(24))
def test_against_a_naive_version(seed, monkeypatch):
    monkeypatch.setattr(evaluate, "CHUNK_ELEMENTS", [1, 2000, 2**25][seed % 3])
    rng = np.random.default_rng(seed)
    sizes = rng.integers(10, 40), rng.integers(8, 70)
    features = [rng.integers(3, size=(n, 3)) if seed % 2 else rng.normal(size=(n, 9)) for n in sizes]  # ties, or none
    arguments = [*features, *(rng.integers(high, size=n) for high in (9, 3) for n in sizes)]
    found = cmc_map(*(map(torch.from_numpy, arguments) if seed % 4 else arguments))
    mAP, cmc, skipped = naive(*arguments)
    assert (found.mAP, found.skipped) == (pytest.approx(mAP), skipped) and found.cmc[:20] == pytest.approx(cmc)


def test_by_hand():
    # The nearest image has the query's identity and camera, and is ignored; hits are then at ranks 2 and 4.
    found = cmc_map([[0.0], [0]], [[1.0], [2], [3], [4], [5]], ["a", "z"], list("ababa"), [1, 1], [1, 1, 2, 2, 2])
    assert (found.mAP, found.cmc[:3].tolist(), found.skipped) == ((1 / 2 + 2 / 4) / 2, [0, 1, 1], 1)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("queries_differ", [False, True])
def test_identical_features_get_the_worst_score_in_any_order(seed, queries_differ):
    rng = np.random.default_rng(seed)
    gallery = np.tile(rng.normal(size=(1, 257)).astype(np.float32), (37, 1))
    query = gallery[:5] + queries_differ * rng.normal(size=(5, 257)).astype(np.float32)
    found = cmc_map(query, gallery, np.arange(5), rng.permutation(37) if seed else np.arange(37), [0] * 5, [1] * 37)
    assert found.mAP == pytest.approx(1 / 37) and found.cmc[35] == 0


def test_twins_tie_although_the_product_rounds_their_columns_differently(monkeypatch):
    product = torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *rest, **options: product(*rest, **options) + 1e-6 * torch.arange(2))
    assert cmc_map([[0.0]], [[1.0], [1.0]], [1], [1, 2], [1], [2, 2]).mAP == 1 / 2


def test_float64_features_keep_their_precision():
    assert cmc_map(np.zeros((1, 1)), np.array([[1], [1 + 1e-10]]), [1], [1, 2], [1], [2, 2]).mAP == 1


def test_a_large_common_offset_changes_nothing():
    rng = np.random.default_rng(0)
    query, gallery = (rng.integers(-50, 50, (n, 16)).astype(np.float32) / 8 for n in (20, 60))
    labels = np.arange(20), np.arange(60) % 20, np.zeros(20), np.ones(60)
    assert cmc_map(query + 2000, gallery + 2000, *labels).mAP == pytest.approx(naive(query, gallery, *labels)[0])


def test_the_whole_distance_matrix_is_never_held(monkeypatch):
    monkeypatch.setattr(evaluate, "CHUNK_ELEMENTS", 20_000)
    ids = torch.arange(1000)
    with torch.profiler.profile(profile_memory=True) as profile:
        cmc_map(torch.randn(1000, 4), torch.randn(1000, 4), ids, ids, ids * 0, ids * 0 + 1)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= 4 * 20_000


def test_a_gallery_of_one():
    assert cmc_map([[0.0]], [[1.0]], [1], [1], [1], [2]).cmc[9] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.0]], [[1.0]], [1], [1], [1], [1]), "no query has a match"),
        (([[0.0]], [[1.0]], [1], [2], [1], [2]), "no query has a match"),
        (([[np.nan]], [[1.0]], [1], [1], [1], [2]), "NaN"),
        (([[0.0]], [[np.inf]], [1], [1], [1], [2]), "NaN"),
        (([[0.0]], [[1.0]], [1, 2], [1], [1], [2]), "identities"),
        (([[0.0]], [[1.0, 2]], [1], [1], [1], [2]), "features must be"),
    ],
)
def test_what_cannot_be_scored_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        cmc_map(*arguments)


def test_accuracy():
    assert accuracy([0, 0, 1, 0], torch.tensor([0, 1, 1, 1])) == (0.5, {0: 1, 1: 1 / 3})


@pytest.mark.parametrize(("predictions", "labels"), [([0], [0, 0]), ([], [])])
def test_accuracy_needs_one_prediction_for_each_label(predictions, labels):
    with pytest.raises(ValueError, match="predictions for"):
        accuracy(predictions, labels)


@pytest.mark.parametrize("cameras", [1, 3])
@pytest.mark.parametrize("noise", [0.0, 1e-3])
def test_standardising_by_camera_removes_its_bias_and_leaves_quiet_dimensions_quiet(cameras, noise):
    rng = np.random.default_rng(0)
    ids, cams = rng.integers(30, size=600), rng.integers(cameras, size=600)
    signal = rng.normal(size=(30, 8))[ids] + 0.1 * rng.normal(size=(600, 8)) + 3 * rng.normal(size=(3, 8))[cams]
    features = torch.from_numpy(np.hstack([signal, 0.5 + noise * rng.normal(size=(600, 200))]))

    def score(x):
        return cmc_map(x[:100], x[100:], ids[:100], ids[100:], np.zeros(100), np.ones(500)).mAP

    assert score(evaluate.standardise_by_camera(features, cams)) > 0.95
    assert score(features) > 0.95 if cameras == 1 else score(features) < 0.6
