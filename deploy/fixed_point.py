"""An upload as a vector of 64-bit whole numbers, whose sums are exact in any order. Nothing is clipped.

Nearly all of an upload is weight matrices. They go as their change from the round's start, which is small, two numbers
to a word. So the vector is about as large as the upload. All else, such as BatchNorm's variances, gets a word a number.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from federated import State

SCALE, LIMIT = 2.0**32, 2.0**30  # a mean of values below LIMIT, times SCALE, is below 2^62
CHANGE_SCALE, CHANGE_LIMIT = 2.0**26, 2.0**4  # and this product is below 2^30


def is_paired(key: str, start: State) -> bool:
    is_weight = key in start and key.startswith("model.") and key.endswith("weight")
    return is_weight and start[key].ndim > 1 and start[key].numel() % 2 == 0


def sizes_of(upload: State, start: State) -> dict[str, int]:
    """In words, and in the vector's order."""
    floats = [key for key in sorted(upload) if upload[key].is_floating_point()]
    return {key: upload[key].numel() // (2 if is_paired(key, start) else 1) for key in floats}


def zeros_for(upload: State, start: State) -> Tensor:
    return torch.zeros(sum(sizes_of(upload, start).values()), dtype=torch.int64)


def parts_of(vector: Tensor, upload: State, start: State) -> Iterator[tuple[str, Tensor]]:
    sizes = sizes_of(upload, start)
    return zip(sizes, vector.split([*sizes.values()]), strict=True)


def doubles(value: Tensor) -> Tensor:
    return torch.empty(value.shape, dtype=torch.float64).copy_(value.cpu()).view(-1)


def whole(name: str, values: Tensor, scale: float, limit: float) -> Tensor:
    if len(values) and not all(abs(end) < limit for end in values.aminmax()):
        raise FloatingPointError(f"{name} has passed {limit:,.0f}, and does not fit in a masked sum")
    return values.mul_(scale).round_().long()


def add_upload(vector: Tensor, upload: State, start: State, share: float) -> None:
    """One client's term of Eq. 9."""
    for key, part in parts_of(vector, upload, start):
        values = doubles(upload[key])
        if is_paired(key, start):
            values -= doubles(start[key])
            low, high = whole(f"the change of {key}", values, share * CHANGE_SCALE, CHANGE_LIMIT).view(2, -1)
            part.add_(low).add_(high, alpha=2**32)
        else:
            part += whole(key, values, share * SCALE, LIMIT)


def average_in(vector: Tensor, like: State, start: State) -> State:
    """Of uploads whose shares sum to one."""
    average = {}
    for key, part in parts_of(vector, like, start):
        if is_paired(key, start):
            low = part.int()  # the lower half, with its sign
            values = doubles(start[key]).add_(torch.cat([low, (part - low) >> 32]), alpha=1 / CHANGE_SCALE)
        else:
            values = part.double() / SCALE
        average[key] = torch.empty_like(like[key]).copy_(values.view(like[key].shape))
    return average
