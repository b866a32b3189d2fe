"""The names that `--method` takes."""

import ast
import difflib
import inspect
import runpy
import sys
import zlib
from collections.abc import Container
from functools import cache
from pathlib import Path
from typing import Any

import authors
import baselines
from dacs import DACS
from errors import UserError
from federated import Client
from recipe import FedStyle
from settings import GROUP_OF, as_flag
from stablefdg import StableFDG


class DACSStableFDG(DACS, StableFDG):
    """DACS's step, in which f_G's pass on x takes StableFDG's style steps. The passes on x' and f_L's take none."""


class DACSSNR(DACS, baselines.SNR):
    """DACS's step, with SNR blocks in both f_G and f_L."""

    fixed_step = True


METHODS: dict[str, type[Client]] = {
    "fedpav": Client,
    "fedavg": Client,
    "dacs": DACS,
    "stablefdg": StableFDG,
    "dacs+stablefdg": DACSStableFDG,
    "fedstyle": FedStyle,
    "fedpav-authors": authors.FedPavAuthors,
    "dacs-authors": authors.DACSAuthors,
    "stablefdg-authors": authors.StableFDGAuthors,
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


def file_of(name: str) -> tuple[Path, str] | None:
    """The file and the class, if any, that `FILE.py` or `FILE.py:Class` names."""
    file, _, chosen = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    return (Path(file).expanduser(), chosen) if file.endswith(".py") else None


def files_beside(file: Path, skipped: Container[str] = ()) -> list[Path]:
    """A Python file, and those that it imports from its own folder, directly or not."""
    files = [file.resolve()]
    for path in files:  # the list grows on the way
        for node in ast.walk(ast.parse(path.read_bytes(), path)):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []
            for top in (top for name in names if (top := name.partition(".")[0]) not in skipped):
                found = [*files[0].parent.glob(f"{top}.py"), *sorted((files[0].parent / top).rglob("*.py"))]
                files += [other for other in found if other not in files]
    return files


@cache
def our_modules() -> set[str]:
    return {"fedstyle"} if __package__ else {path.stem for path in files_beside(Path(__file__).with_name("run.py"))}


def is_ours(module: str) -> bool:
    return module.partition(".")[0] in our_modules()


def load_method(file: Path, chosen: str) -> type[Client]:
    if not file.is_file():
        raise UserError(f"--method {file}: no such file")
    folder = str(file.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)
    for path in files_beside(file, our_modules())[1:]:  # they may have been edited since they were last imported
        sys.modules.pop(".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"), None)
    try:
        defined = runpy.run_path(str(file), run_name="own_method")
    except ImportError as error:
        cure = f" fedstyle's own {error.name}.py comes first, so rename yours." if is_ours(error.name or "") else ""
        if __package__ and Path(__file__).with_name(f"{error.name}.py").exists():
            cure = f" With fedstyle installed, that is fedstyle.{error.name}."
        raise UserError(f"--method {file}: {error}.{cure}") from error
    clients = {name: c for name, c in defined.items() if isinstance(c, type) and issubclass(c, Client)}
    own = list(dict.fromkeys(c for c in clients.values() if c.__module__ == "own_method"))
    if chosen in clients:
        return clients[chosen]
    if chosen or len(own) != 1:
        options = " or ".join(f"{file}:{c.__name__}" for c in own)
        wanted = (
            f"has no subclass of federated.Client called {chosen}" if chosen else "must define exactly one subclass"
        )
        raise UserError(f"{file} {wanted}, and has {len(own)}." + (f" Pass --method {options}." if own else ""))
    return own[0]


def find_method(name: str | type[Client]) -> type[Client]:
    """A name from the table, a Python file with a subclass of `Client`, or such a class itself."""
    if not isinstance(name, str):
        if not (isinstance(name, type) and issubclass(name, Client)):
            raise UserError(f"a method is a name, a file or a subclass of federated.Client, and {name!r} is none")
        return name
    if name in METHODS:
        return METHODS[name]
    if found := file_of(name):
        return load_method(*found)
    close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name.lower(), METHODS, 1, 0.5))
    raise UserError(f"there is no --method {name}.{close} Choose from {', '.join(METHODS)}, or give a .py file.")


def name_of(method: str | type[Client]) -> str:
    if isinstance(method, str):
        return method
    return next((name for name, known in METHODS.items() if known is method), method.__name__)


def own_flags(method: type[Client]) -> dict[str, dict[str, Any]]:
    """The `flags` of a method and of its bases."""
    flags = {name: keywords for c in method.__mro__[::-1] for name, keywords in vars(c).get("flags", {}).items()}
    for name in flags:
        if name in GROUP_OF or name in ("help", "preset", "resume", "check", "evaluate") or not name.isidentifier():
            raise UserError(f"{method.__name__} cannot declare {as_flag(name)}: it is taken, or is not a Python name")
    return flags


def method_checksum(name: str | type[Client]) -> int | None:
    """Of the code of a user's method, whatever its line ends. None for fedstyle's, or where Python kept no source."""
    if isinstance(name, str):
        if not (found := file_of(name)):
            return None
        find_method(name)  # to say so if it is missing
        texts = [found[1].encode(), *(file.read_bytes() for file in files_beside(found[0], our_modules()))]
    else:
        functions = [
            f for c in name.__mro__ if issubclass(c, Client) and not is_ours(c.__module__) for f in vars(c).values()
        ]
        try:
            texts = [inspect.getsource(f).encode() for f in map(inspect.unwrap, functions) if inspect.isfunction(f)]
        except OSError:
            return None
    return zlib.crc32(b"\0".join(texts).replace(b"\r\n", b"\n")) if texts else None
