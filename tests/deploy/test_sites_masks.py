"""The masking protocol alone, step by step."""

import pytest
import torch

pytest.importorskip("nvflare")
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from deploy.fixed_point import add_upload, average_in, zeros_for
from deploy.kits import make_kits
from deploy.masks import BLOCK, Attempt, Reveals, add_masks, unmask, unseal
from fedstyle.errors import UserError

PARTIES, SHARES = {"a": 1, "b": 2, "c": 3}, {"a": 0.5, "b": 0.3, "c": 0.2}


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    return {kit.name: kit for kit in make_kits(tmp_path_factory.mktemp("kits"), "127.0.0.1:9", list(PARTIES))}


def state(seed):
    torch.manual_seed(seed)
    weight = torch.randn(8, 6, 2, 2).contiguous(memory_format=torch.channels_last)
    return {"model.weight": weight, "variance": torch.rand(9) * 10.0 ** torch.arange(9), "steps": torch.tensor(3)}


def agreed(kits, parties=PARTIES):
    attempts = {name: Attempt(kits[name], state(0), parties) for name in parties}
    adverts = {name: attempt.advertise() for name, attempt in attempts.items()}
    for attempt in attempts.values():
        attempt.agree(adverts)
    return attempts, adverts


def uploaded(kits, folder):
    attempts, _ = agreed(kits)
    for name, attempt in attempts.items():
        attempt.add(state(PARTIES[name]), SHARES[name])
        Reveals(folder / name).expect(attempt)
    sent = {}
    for name, attempt in attempts.items():
        parts = [attempt.masked(part) for part in range(3)]
        assert ["pieces" in part for part in parts] == [False, False, True]
        sent[name] = parts[-1] | {"masked": torch.cat([part["upload"]["masked"] for part in parts])}
    return attempts, sent


def test_a_mask_is_aes_of_a_counter_and_wraps_around():
    seed, count = bytes(range(32)), BLOCK + 2
    blocks = b"".join(number.to_bytes(16, "big") for number in range(count // 2))
    stream = Cipher(algorithms.AES(seed), modes.ECB()).encryptor().update(blocks)
    vector = torch.full([count], 2**63 - 1)
    add_masks(vector, {seed: -1})
    for i in (0, 1, count - 1):
        assert int(vector[i]) % 2**64 == (2**63 - 1 - int.from_bytes(stream[8 * i : 8 * i + 8], "little")) % 2**64


@pytest.mark.parametrize("revealing", ["abc", "ab", "ac", "bc"])
def test_all_sites_or_all_but_one_unmask_the_average(kits, tmp_path, revealing):
    attempts, sent = uploaded(kits, tmp_path)
    revealed = {}
    for name in revealing:  # from its disk, as after a restart
        sealed = {sender: answer["pieces"][name] for sender, answer in sent.items()}
        revealed[name] = Reveals(tmp_path / name).reveal(attempts[name].public, sealed)
        Reveals(tmp_path / name).check(attempts[name])
        for others in ({"a": 1, "b": 2}, PARTIES | {"c": 4}):  # other sites, or other data
            with pytest.raises(UserError, match="summed already"):
                Reveals(tmp_path / name).check(Attempt(kits[name], state(0), others))
    average = average_in(unmask(sum(answer["masked"] for answer in sent.values()), revealed), state(0), state(0))
    for key in ("model.weight", "variance"):
        exact = sum(SHARES[name] * state(seed)[key].double() for name, seed in PARTIES.items())
        assert torch.allclose(average[key].double(), exact, rtol=1e-7, atol=3e-8)
        assert average[key].stride() == state(0)[key].stride()

    for senders, known in (("a", revealed), ("ab", revealed), ("abc", {revealing[0]: revealed[revealing[0]]})):
        with pytest.raises(UserError, match="do not cancel"):
            unmask(sum(sent[name]["masked"] for name in senders), known)


def test_a_site_reveals_only_when_all_uploads_of_its_latest_attempt_are_in(kits, tmp_path):
    first, early = uploaded(kits, tmp_path)
    attempts, sent = uploaded(kits, tmp_path)
    assert not (early["a"]["masked"] == sent["a"]["masked"]).any()
    reveals = Reveals(tmp_path / "a")
    sealed, stale = ({name: answer["pieces"]["a"] for name, answer in each.items()} for each in (sent, early))
    assert reveals.reveal(first["a"].public, stale) is None
    assert reveals.reveal(attempts["a"].public, {name: sealed[name] for name in "ab"}) is None
    for wrong in (stale["c"], sealed["b"], sent["a"]["pieces"]["c"]):
        with pytest.raises(InvalidTag):
            reveals.reveal(attempts["a"].public, sealed | {"c": wrong})
    reveals.check(Attempt(kits["a"], state(0), {"a": 1, "b": 2}))


def test_a_site_checks_the_keys_and_who_takes_part(kits, tmp_path):
    attempts, adverts = agreed(kits)
    foreign = make_kits(tmp_path, "127.0.0.1:9", ["b"])[1]
    others = Attempt(foreign, state(0), PARTIES), Attempt(kits["server"], state(0), PARTIES)
    others += Attempt(kits["b"], state(1), PARTIES), Attempt(kits["b"], state(0), PARTIES | {"c": 4})
    for wrong in (
        *(adverts | {"b": other.advertise()} for other in others),
        adverts | {"b": adverts["b"] | {"public": others[0].public}},
        adverts | {"b": adverts["c"], "c": adverts["b"]},
        adverts | {"a": agreed(kits)[1]["a"]},
        {name: adverts[name] for name in "ab"},
    ):
        with pytest.raises(UserError, match="Tell its operator"):
            attempts["a"].agree(wrong)


def test_only_its_receiver_opens_a_message(kits):
    attempts, _ = agreed(kits)
    sealed = attempts["a"].seal("b", b"styles", [0, 1])
    assert b"styles" not in sealed and unseal(attempts["b"].seals["a"], sealed, [0, 1]) == b"styles"
    for key, label in ((attempts["c"].seals["a"], [0, 1]), (attempts["b"].seals["a"], [1, 0])):
        with pytest.raises(InvalidTag):
            unseal(key, sealed, label)


@pytest.mark.parametrize("sign", [1, -1, torch.inf, torch.nan])
@pytest.mark.parametrize(("key", "step"), [("variance", 2.0**31), ("model.weight", 16.1)])
def test_what_does_not_fit_is_refused_and_never_clipped(kits, key, step, sign):
    upload = state(0)
    upload[key][-1] += sign * step
    with pytest.raises(FloatingPointError, match=key):
        Attempt(kits["a"], state(0), PARTIES).add(upload, 0.5)


@pytest.mark.parametrize("clients", [1, 3, 100])
@pytest.mark.parametrize("change", [0, 1e-6, 1e-2, 15.9])
def test_whole_numbers_give_the_average_for_changes_of_every_size_and_sign(clients, change):
    torch.manual_seed(clients)
    shapes = {"model.weight": (40, 5), "model.odd.weight": (3, 3), "model.bias": (4,), "model.empty.weight": (0, 2)}
    start = {key: 100 * torch.randn(shape, dtype=torch.float64) for key, shape in shapes.items()}
    signs = {key: torch.randn(shape).sign() for key, shape in shapes.items()}  # shared, so that the sums are extreme
    uploads = [
        {key: start[key] + change * signs[key] * (1 - torch.rand(shapes[key]) / 9) for key in start}
        | {"model.late.weight": torch.randn(2, 2).double()}
        for _ in range(clients)
    ]
    shares, vector = torch.rand(clients).double().softmax(0).tolist(), zeros_for(uploads[0], start)
    for upload, share in zip(uploads, shares, strict=True):
        add_upload(vector, upload, start, share)
    assert len(vector) == 100 + 9 + 4 + 4 and vector.abs().max() < 2**62
    average = average_in(vector, uploads[0], start)
    for key in uploads[0]:
        exact = sum(share * upload[key] for upload, share in zip(uploads, shares, strict=True))
        torch.testing.assert_close(average[key], exact, rtol=0, atol=clients * 2**-27 + 1e-12)
