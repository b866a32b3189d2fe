"""The names that `--method` takes."""

import difflib
import runpy
from pathlib import Path

import baselines
from dacs import DACS
from errors import UserError
from federated import Client
from recipe import FedStyle
from stablefdg import StableFDG


class DACSStableFDG(DACS, StableFDG):
    """DACS's step, in which f_G's pass on x takes StableFDG's style steps. The passes on x' and f_L's take none."""


class DACSSNR(DACS, baselines.SNR):
    """DACS's step, with SNR blocks in both f_G and f_L."""


METHODS: dict[str, type[Client]] = {
    "fedpav": Client,
    "fedavg": Client,
    "dacs": DACS,
    "stablefdg": StableFDG,
    "dacs+stablefdg": DACSStableFDG,
    "fedstyle": FedStyle,
    "single": baselines.Single,
    "joint": baselines.Joint,
    "fedprox": baselines.FedProx,
    "moon": baselines.MOON,
    "scaffold": baselines.SCAFFOLD,
    "fedreid": baselines.FedReID,
    "fedbn": baselines.FedBN,
    "mixstyle": baselines.MixStyle,
    "crossstyle": baselines.CrossStyle,
    "dsu": baselines.DSU,
    "snr": baselines.SNR,
    "dacs+snr": DACSSNR,
    "feddg": baselines.FedDG,
    "fedsr": baselines.FedSR,
}


def find_method(name: str) -> type[Client]:
    """A name from the table, or a Python file that defines one subclass of `Client`."""
    if name in METHODS:
        return METHODS[name]
    if not name.endswith(".py"):
        close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name.lower(), METHODS, 1, 0.5))
        raise UserError(f"there is no --method {name}.{close} Choose from {', '.join(METHODS)}, or give a .py file.")
    if not Path(name).is_file():
        raise UserError(f"--method {name}: no such file")
    defined = runpy.run_path(name, run_name="own_method").values()
    found = [c for c in defined if isinstance(c, type) and issubclass(c, Client) and c.__module__ == "own_method"]
    if len(found) != 1:
        raise UserError(f"{name} must define exactly one subclass of federated.Client, and has {len(found)}")
    return found[0]
