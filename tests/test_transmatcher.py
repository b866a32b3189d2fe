"""TransMatcher's pieces."""

import numpy as np
import pytest
import torch
from PIL import Image

import transmatcher
from augment import _distort
from errors import UserError
from reid_model import Extractor, Spec, TrainedModel
from transmatcher import Encoder, Matcher, graph_sampler, pair_loss


def wave(like, rate, phase=0):
    return (torch.arange(like.numel(), dtype=torch.float64) ** 2 * rate + phase).sin().view_as(like)


@pytest.mark.parametrize("pairs", [1, 4, 100])
def test_it_gives_its_authors_numbers(pairs, monkeypatch):
    """The figures are from the modules of ShengcaiLiao/TransMatcher at 97ff529, in float64, with these weights."""
    monkeypatch.setattr(transmatcher, "_pairs_at_once", lambda tokens, hidden: pairs)
    encoder, matcher = Encoder(5, 4, 3, 8).double(), Matcher(6, 4, 3, 8).double()
    weights = [*encoder.parameters(), *matcher.parameters()]
    for i, weight in enumerate(weights):
        weight.data = wave(weight, 0.37, i) / 2
    maps = wave(torch.empty(6, 5, 3, 2), 0.11).requires_grad_()
    tokens = encoder(maps)
    loss = pair_loss(matcher(tokens, tokens), torch.arange(6) // 2)
    loss.backward()
    with torch.no_grad():
        scores = matcher.eval()(tokens[:2], tokens[1:])[:, -1]
    found = [tokens.abs().sum(), loss, maps.grad.abs().sum(), sum(w.grad.abs().sum() for w in weights), *scores]
    theirs = [228.61127499656888, 3.825378665218478, 8.539573769286344, 53.666033575156014]
    theirs += [0.617125401601226, 0.6388240299865366]
    assert [value.item() for value in found] == pytest.approx(theirs, abs=1e-9)


@pytest.mark.parametrize(("Q", "G", "positions"), [(1, 1, 1), (3, 5, 4), (5, 2, 7)])
def test_the_sparse_backward_pass_equals_the_plain_one(Q, G, positions):
    torch.manual_seed(Q)
    sizes = (Q, positions, 3), (G, positions, 3), (positions, positions)
    inputs = query, gallery, prior = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes]
    similarities = torch.einsum("qtd,gsd,ts->qgts", query, gallery, prior)
    plain, ours = torch.stack([similarities.amax(3), similarities.amax(2)], 2), transmatcher._Maxima.apply(*inputs)
    torch.testing.assert_close(ours, plain)
    weights = torch.randn_like(plain)
    torch.testing.assert_close(*(torch.autograd.grad(maxima, inputs, weights) for maxima in (ours, plain)))


def test_training_never_keeps_the_similarities():
    tokens, kept = torch.randn(8, 40, 6, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        Matcher(40, 2, 3, 4)(tokens, tokens)
    assert max(kept) == 8 * 8 * 2 * 40


def test_tokens_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"must be \[N, 4, 6\]"):
        Matcher(4, 2, 3, 4)(torch.zeros(1, 4, 6), torch.zeros(1, 4, 2))


@pytest.mark.parametrize(("classes", "steps", "asked"), [(9, 20, [(9, 9), (9, 9), (9, 2)]), (500, 3, [(60, 3)])])
def test_a_batch_is_an_anchor_and_its_nearest(classes, steps, asked):
    place, calls = np.random.default_rng(0).random(classes), []

    def match(candidates, anchors):
        calls.append((candidates, anchors))
        gaps = torch.from_numpy(abs(place[candidates[:anchors], None] - place[candidates]))
        return -gaps - 9 * (gaps == 0)  # a matcher need not like an image's own best

    batches = list(graph_sampler(match, classes, 4, steps, np.random.default_rng(1)))
    assert [(len(candidates), anchors) for candidates, anchors in calls] == asked and len(batches) == steps
    first = batches[: min(steps, classes)]
    assert len({batch[0] for batch in first}) == len(first)
    for batch in first:
        assert list(batch) == sorted(calls[0][0], key=lambda other: abs(place[other] - place[batch[0]]))[:4]


def test_distortion_keeps_greys_grey_and_covers_a_square():
    torch.manual_seed(0)
    x = _distort(torch.full((64, 3, 40, 20), 0.25))
    torch.testing.assert_close(x[:, 0], x[:, 1])
    white = x[:, 0] == 1
    high, wide = white.any(2).sum(1), white.any(1).sum(1)
    assert high.equal(wide) and white.sum((1, 2)).equal(high * wide) and (high.min(), high.max()) == (1, 15)
    assert x[x < 1].max() <= 0.6 and x.min() >= 0


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    spec = Spec("tiny", (32, 16), stripes=2, cosine=True, neck=False, matcher=(4, 2, 8))
    return TrainedModel(Extractor(spec))


@pytest.mark.parametrize("held", [1, 2 * 8 * 8 * 4, 1e9])
def test_a_model_scores_pairs_alike_however_little_it_may_hold(held, model, monkeypatch):
    rng = np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(256, size=(32, 16, 3), dtype=np.uint8)) for _ in range(12)]
    tokens = model.extractor.tokens(next(model._inputs(model._opened(pictures), range(12), 12)))
    expected = model.matcher(tokens[:5], tokens[5:]).detach()
    monkeypatch.setattr(transmatcher, "_HELD_BYTES", held)
    torch.testing.assert_close(model.match(pictures[:5], pictures[5:], batch_size=3), expected)
    lists = torch.from_numpy(rng.integers(7, size=(5, 3)))
    found = model.match(pictures[:5], [*pictures[5:], "never read.jpg"], lists.tolist(), batch_size=3)
    torch.testing.assert_close(found, expected.gather(1, lists))
    torch.testing.assert_close(model.embed(pictures), model.extractor.vector(tokens).detach())
    assert expected.std() > 1e-4


@pytest.mark.parametrize("lists", [[[1]], [[-1]], [0], [[0], [0]], [[0.0]]])
def test_lists_that_name_no_gallery_image_are_refused(lists, model):
    with pytest.raises(ValueError, match="lists must"):
        model.match(Image.new("RGB", (4, 8)), Image.new("RGB", (4, 8)), lists)


def test_a_plain_model_has_no_matcher():
    model = TrainedModel(Extractor(Spec("tiny", (16, 16))))
    with pytest.raises(UserError, match="no matcher"):
        model.match([], [])
