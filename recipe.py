"""`--method fedstyle`: the plain client with other defaults. docs/recipe.md says how each was chosen."""

from typing import Any

from federated import Client
from settings import Settings


class FedStyle(Client):
    """A plain step costs a quarter of DACS's, so three times as many of them still take less time."""

    fixed_step = True

    @classmethod
    def defaults(cls, settings: Settings) -> dict[str, Any]:
        recipe: dict[str, Any] = dict(input_norm=True, pad_edge=True, erase=0.0, clip=settings.clip or 5.0)
        recipe |= dict(flip_test=settings.flip > 0)  # a mirrored digit is another thing
        rounds = 3 * settings.rounds
        if settings.task == "reid" and settings.iters:
            recipe |= dict(stripes=min(4, settings.map_rows), cosine=True)
            rounds, recipe["iters"] = 3 * rounds, max(settings.iters // 3, 1)  # the same steps, averaged more often
        return recipe | dict(rounds=rounds, milestones=tuple(round(part * rounds) for part in (0.5, 0.75, 0.9)))
