"""`--method fedstyle` and its ingredients."""

import itertools
import math
from functools import partial

import pytest
import torch
from helpers import batch, client_of, main, passes, result, same_state, weights
from torch.testing import assert_close

import augment
from losses import triplet_loss
from recipe import FedStyle
from reid_model import Extractor, Spec, TrainedModel
from settings import resolve


def model(**ingredients):
    torch.manual_seed(0)
    return TrainedModel(Extractor(Spec("tiny", (64, 32), **ingredients)))


def test_input_norm_hides_each_images_colour_cast():
    x, gain, offset = torch.randn(3, 3, 64, 32), 1 + torch.rand(3, 3, 1, 1), torch.randn(3, 3, 1, 1)
    assert_close(model(input_norm=True)(gain * x + offset), model(input_norm=True)(x), atol=1e-4, rtol=0)
    assert (model()(gain * x + offset) - model()(x)).abs().max() > 1e-3


def test_stripes_are_pooled_apart():
    maps = torch.arange(8.0).view(1, 1, 4, 2)
    assert model(stripes=2).extractor.pool(maps).tolist() == [[1.5, 5.5]]
    assert model(stripes=3).extractor.pool(maps).tolist() == [[1.5, 4.5, 6.5]]


def test_cosine_and_the_flipped_copy():
    x, plain = torch.randn(3, 3, 64, 32), model()
    total = plain(x) + plain(x.flip(3))
    assert_close(model(flip_test=True, cosine=True)(x), total / total.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("highlighter", [False, True])
def test_centred_stripes_lose_their_mean_in_scoring_alone(highlighter):
    plain, centred = (model(stripes=2, highlighter=highlighter, centre_stripes=on) for on in (False, True))
    x = torch.randn(3, 3, 64, 32)
    parts = plain(x).split(plain.extractor.channels[-1], 1)
    halves = [(top - bottom) / 2 for top, bottom in zip(parts[::2], parts[1::2], strict=True)]
    assert_close(centred(x), torch.cat([sign * half for half in halves for sign in (1, -1)], 1))
    assert_close(centred.extractor(x), plain(x))
    assert_close(model(centre_stripes=True)(x), model()(x))  # one stripe would leave nothing


def test_the_signed_root_is_taken_in_scoring_alone():
    x, plain, rooted = torch.randn(3, 3, 64, 32), model(), model(signed_root=True)
    assert_close(rooted(x) * rooted(x).abs(), plain(x))
    assert_close(rooted.extractor(x), plain(x))


def test_soft_triplets_sum_over_every_triplet_of_an_anchor():
    points, labels = [0.0, 2.0, 2.5, 3.0, 7.0], [0, 0, 0, 1, 1]
    sums = [0.0] * 5
    for a, p, n in itertools.permutations(range(5), 3):
        if labels[a] == labels[p] != labels[n]:
            sums[a] += math.exp((abs(points[a] - points[p]) - abs(points[a] - points[n]) + 0.3) / 0.5)
    loss = partial(triplet_loss, torch.tensor(points)[:, None], torch.tensor(labels), 0.3)
    assert loss(0.5) == pytest.approx(0.5 * sum(map(math.log1p, sums)) / 5)
    assert loss(1e-4) == pytest.approx(loss(0).item(), abs=1e-3)


def test_the_hardest_triplets_would_shrink_weak_features_and_soft_ones_spread_them():
    torch.manual_seed(0)
    labels = torch.arange(32) // 4
    features = 0.01 * (torch.randn(32, 16) + 0.4 * torch.randn(8, 16)[labels])
    hard, soft = ([triplet_loss(scale * features, labels, 0.5, T) for scale in (1, 2)] for T in (0, 0.5))
    assert hard[0] < hard[1] and soft[0] > soft[1]


@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [0, 1, 2, 3], [0, 0, 1, 2]])
def test_soft_triplets_pass_over_an_anchor_that_has_none(labels):
    features = torch.ones(4, 3, requires_grad=True)
    loss = triplet_loss(features, torch.tensor(labels), 0.0, 1.0)
    loss.backward()
    assert features.grad.isfinite().all() and loss.item() == pytest.approx(math.log(3) / 2 * (labels == [0, 0, 1, 2]))


def test_jitter_keeps_greys_grey_and_stays_in_range():
    greys = augment.jitter(torch.full((500, 3, 1, 1), 0.5), 0.2)
    assert_close(greys, greys[:, :1].expand_as(greys))
    assert 0.4**1.2 <= greys.min() < 0.37 and 0.63 < greys.max() <= 0.6**0.8


@pytest.mark.parametrize("preset", [None, "small", "demo"])
@pytest.mark.parametrize("task", ["reid", "classification"])
def test_the_recipe_takes_fewer_passes_than_dacs(task, preset):
    given = {"sources": ["a"], "task": task}
    dacs, ours = resolve(given, preset), resolve(given, preset, method_defaults=FedStyle.defaults)
    totals = []
    for method, s in (("dacs", dacs), ("fedstyle", ours)):
        client = client_of(method, task=task, input_norm=s.input_norm, stripes=min(s.stripes, 2), flip_test=s.flip_test)
        totals.append(sum(passes(client, *batch())) * s.rounds * s.steps(999))
    assert 0.5 < totals[1] / totals[0] <= 0.75


@pytest.mark.parametrize("task", ["reid", "classification"])
@pytest.mark.parametrize("backbone", ["tiny", "convnet", "resnet18"])
@pytest.mark.parametrize("height", [16, 40, 65])
def test_the_recipes_stripes_fit_the_network(height, backbone, task):
    given = {"sources": ["a"], "task": task, "backbone": backbone, "size": (height, 16)}
    s = resolve(given, method_defaults=FedStyle.defaults)
    rows = Extractor(Spec(backbone, s.size, task)).eval().maps(torch.zeros(1, 3, *s.size)).shape[2]
    assert s.map_rows == rows and s.stripes == (min(rows, 4) if task == "reid" else 1)


def test_the_recipe_is_only_flags(reid, tmp_path):
    flags = "--input-norm --pad-edge --erase 0 --clip 5 --flip-test --stripes 2 --cosine"
    assert main(reid, "--method", "fedstyle", "--out", tmp_path / "recipe") == 0
    assert main(reid, "--method", "fedpav", flags.split(), "--out", tmp_path / "flags") == 0
    assert same_state(weights(tmp_path / "recipe"), weights(tmp_path / "flags"))
    assert result(tmp_path / "recipe")["mAP"] == result(tmp_path / "flags")["mAP"]
