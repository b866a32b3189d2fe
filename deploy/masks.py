"""Secure aggregation, after Bonawitz et al. (CCS 2017, Fig. 4): a site's `Attempt`, and the server's `unmask`.

A site sends x + PRG(b) + the sum of +-PRG(s) over the other sites, where b is its own seed and s is a pair's. No s is
ever shared or revealed: if an upload is missing, the round is tried again with new keys. Each other site holds a piece
of b, so once all uploads are in, the round can be finished without any one site. In the paper's terms, t = n - 1.
"""

import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from deploy.fixed_point import add_upload, zeros_for
from deploy.kits import Kit
from federated import State
from fedstyle.checkpoint import save_json
from fedstyle.errors import UserError

BLOCK = 2**15  # numbers masked at a time, so that they stay in the cache


def digest(state: State) -> str:
    total = hashlib.sha256()
    for key in sorted(state):
        total.update(state[key].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def steps_of(state: State) -> State:
    """What goes unmasked: BatchNorm's counts of steps, which the server knows anyway."""
    return {key: value for key, value in state.items() if key.endswith(".num_batches_tracked")}


def add_masks(vector: Tensor, signs: dict[bytes, int]) -> None:
    """Add or subtract each seed's PRG, which is AES-CTR, modulo 2^64."""
    streams = {seed: Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor() for seed in signs}
    for block in vector.split(BLOCK):
        numbers = block.numpy().view(np.uint64)
        for seed, stream in streams.items():
            mask = np.frombuffer(stream.update(bytes(numbers.nbytes)), "<u8")
            (np.add if signs[seed] > 0 else np.subtract)(numbers, mask, out=numbers)


def seed_of(pieces: dict[str, bytes]) -> bytes:
    return hashlib.sha256(b"".join(pieces[name] for name in sorted(pieces))).digest()


def unmask(total: Tensor, revealed: dict[str, dict[str, bytes]]) -> Tensor:
    """The sum of all masked uploads, less the masks that all the sites, or all but one, have revealed."""
    seeds = [revealed[name][name] for name in revealed]
    for absent in next(iter(revealed.values())).keys() - revealed.keys():
        seeds.append(seed_of({name: pieces[absent] for name, pieces in revealed.items()}))
    add_masks(total, dict.fromkeys(seeds, -1))
    if total[:BLOCK].abs().max() > 2**62:  # as half of all masked words are, and no others
        raise UserError("the sites' masks do not cancel. Each site needs the server's version of fedstyle.")
    return total


def unseal(key: bytes, sealed: bytes, label: list[Any]) -> bytes:
    return AESGCM(key).decrypt(sealed[:12], sealed[12:], json.dumps(label).encode())


class Attempt:
    """A site's part in one try at a round. `parties` are the round's sites, each with the checksum of its data."""

    def __init__(self, kit: Kit, start: State, parties: dict[str, int]) -> None:
        self.kit, self.state, self.start, self.parties = kit, start, digest(start), parties
        self.secret = X25519PrivateKey.generate()
        self.public = self.secret.public_key().public_bytes_raw()
        self.signs: dict[bytes, int] = {}  # of the seeds that it shares with each other site
        self.seals: dict[str, bytes] = {}  # the keys of messages to and from each site
        self.pieces: dict[str, bytes] = {}  # of its own seed, once the vector is masked
        self.vector = torch.zeros(0, dtype=torch.int64)

    def signed_text(self, name: str, public: bytes) -> bytes:
        return json.dumps(["fedstyle round", self.start, self.parties, name, public.hex()], sort_keys=True).encode()

    def advertise(self) -> dict[str, bytes]:
        """The paper's AdvertiseKeys. The signature also covers the starting weights and who takes part."""
        return {"public": self.public, **self.kit.sign(self.signed_text(self.kit.name, self.public))}

    def agree(self, adverts: dict[str, dict[str, bytes]]) -> None:
        """ShareKeys' checks, and the key agreement. Sites that saw other keys than these derive other secrets."""
        publics = {name: adverts[name]["public"] for name in sorted(adverts)}
        distinct = len(set(publics.values())) == len(publics)
        if publics.keys() != self.parties.keys() or publics.get(self.kit.name) != self.public or not distinct:
            raise UserError("the server passed on other keys than those of this round's sites. Tell its operator.")
        for name, public in publics.items():
            if not self.kit.has_signed(name, adverts[name], self.signed_text(name, public)):
                raise UserError(f"{name} has not signed the key that the server passed on. Tell its operator.")
            shared = self.secret.exchange(X25519PublicKey.from_public_bytes(public))
            derived = HKDF(hashes.SHA256(), 64, b"".join(publics.values()), b"fedstyle masks").derive(shared)
            self.seals[name] = derived[:32]
            if name != self.kit.name:
                self.signs[derived[32:]] = 1 if self.kit.name > name else -1

    def seal(self, receiver: str, text: bytes, label: list[Any]) -> bytes:
        nonce = secrets.token_bytes(12)
        return nonce + AESGCM(self.seals[receiver]).encrypt(nonce, text, json.dumps(label).encode())

    def add(self, upload: State, share: float) -> None:
        assert not self.pieces, "masks hide only one vector"
        if not len(self.vector):
            self.vector = zeros_for(upload, self.state)
        add_upload(self.vector, upload, self.state, share)

    def masked(self, part: int) -> dict[str, Any]:
        """MaskedInputCollection, in as many parts as there are sites. The pieces of its seed leave only with the last,
        so they are also ConsistencyCheck's proof that its upload has left, for these weights and these sites."""
        me = self.kit.name
        if not self.pieces:
            self.pieces = {name: secrets.token_bytes(32) for name in self.parties if name != me}
            self.pieces[me] = seed_of(self.pieces)
            add_masks(self.vector, self.signs | {self.pieces[me]: 1})
        answer: dict[str, Any] = {"upload": {"masked": self.vector.tensor_split(len(self.parties))[part]}}
        if part == len(self.parties) - 1:
            answer["pieces"] = {name: self.seal(name, piece, [me]) for name, piece in self.pieces.items()}
        return answer


class Reveals:
    """What a site has revealed, on its disk. Training repeats to the bit, so two sums from the same weights over
    other sites, or over other data, would differ by one site's upload."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved = json.loads(path.read_bytes()) if path.exists() else {"revealed": {}}

    def check(self, attempt: Attempt) -> None:
        parties = self.saved["revealed"].get(attempt.start, attempt.parties)
        if parties != attempt.parties:
            raise UserError(
                f"this round was summed already, over {', '.join(parties)} and their data then, and another sum would "
                "give an upload away. The server must resume from the run's newest folder, or with just those sites."
            )

    def expect(self, attempt: Attempt) -> None:
        """Keep the keys of the sealed pieces, so that the round can be finished after a restart."""
        seals = {name: key.hex() for name, key in attempt.seals.items()}
        self.saved |= {"public": attempt.public.hex(), "start": attempt.start, "parties": attempt.parties}
        self.saved["seals"] = seals
        save_json(self.path, self.saved)

    def reveal(self, public: bytes, sealed: dict[str, bytes]) -> dict[str, bytes] | None:
        """Unmasking: its seed, and its piece of each other's. None unless all uploads of its latest attempt are in."""
        saved = self.saved
        if saved.get("public") != public.hex() or sealed.keys() != saved["parties"].keys():
            return None
        pieces = {name: unseal(bytes.fromhex(saved["seals"][name]), sealed[name], [name]) for name in sealed}
        saved["revealed"][saved["start"]] = saved["parties"]
        save_json(self.path, saved)
        return pieces
