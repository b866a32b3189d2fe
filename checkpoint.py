"""A run's folder: atomic, versioned files, the lock that keeps a second run out, and resuming."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, MutableMapping
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from errors import UserError

FORMAT_VERSION = 1
State = dict[str, Tensor]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save wraps the file's error, or a Ctrl-C, in one of its own
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        if not isinstance(cause, OSError):
            raise
        full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space and pass --resume: the last checkpoint is whole." if full else "Choose another --out."
        raise UserError(f"cannot write {path}: {cause.strerror or cause}. {cure}") from error


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with open(partial, "w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def save_json(path: Path, value: Any, lines: bool = False) -> None:
    with atomic(path) as file:
        texts = [json.dumps(item) for item in value] if lines else [json.dumps(value, indent=1)]
        file.write("".join(f"{text}\n" for text in texts).encode())


def save_file(path: Path, kind: str, content: dict[str, Any], attachments: dict[str, Path] | None = None) -> None:
    """A .pt file is a zip archive. Attachments are streamed into it as further members, which torch.load ignores."""
    with atomic(path) as file:
        torch.save({"format": f"fedstyle {kind}", "version": FORMAT_VERSION, **content}, file)
        if attachments:
            with zipfile.ZipFile(file, "a") as archive:
                top = archive.namelist()[0].split("/")[0]
                for name, source in attachments.items():
                    archive.write(source, f"{top}/{name}")


def load_file(path: Path, kind: str) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no file {path}. A run keeps its {kind} in its folder, as {kind}.pt.")
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():  # torch.load does not check checksums
                raise zipfile.BadZipFile(member)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        raise UserError(
            f"{path} is truncated, damaged or not a fedstyle {kind}. Use a whole copy of {kind}.pt."
        ) from error
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, str) or found != f"fedstyle {kind}" or not isinstance(content.get("version"), int):
        what = f"a {found}" if found in ("fedstyle model", "fedstyle checkpoint") else "some other file"
        raise UserError(f"{path} is {what}, not a fedstyle {kind}. Use the {kind}.pt of a run.")
    if content["version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has the newer format {content['version']}; this reads {FORMAT_VERSION}. Upgrade fedstyle."
        )
    return content


def client_members(archive: zipfile.ZipFile) -> dict[int, str]:
    return {int(Path(name).stem): name for name in archive.namelist() if "/clients/" in name}


def load_private(path: Path, client: int) -> State:
    """A client's private state from a checkpoint; empty if it has none there."""
    with zipfile.ZipFile(path) as archive:
        member = client_members(archive).get(client)
        return torch.load(BytesIO(archive.read(member)), map_location="cpu", weights_only=True) if member else {}


class Shelf(MutableMapping[int, State]):
    """The clients' private states, on disk between their turns, so that memory does not grow with their number."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[int, Path] = {}

    def __setitem__(self, client: int, state: State) -> None:
        path = self.files[client] = self.folder / f"{client}.pt"
        with writing(path), open(path, "wb") as file:
            torch.save({key: value.cpu() for key, value in state.items()}, file)

    def __getitem__(self, client: int) -> State:
        return torch.load(self.files[client], weights_only=True)

    def __contains__(self, client: object) -> bool:
        return client in self.files

    def __delitem__(self, client: int) -> None:
        self.files.pop(client).unlink()

    def __iter__(self) -> Iterator[int]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """A lock that the operating system drops when its process dies, so none is ever stale."""
    busy = UserError(f"another run is using {path.parent} right now. Wait for it, or choose another --out.")
    try:
        import fcntl
    except ImportError:  # Windows; an SQLite transaction is the standard library's portable lock
        import sqlite3

        with contextlib.closing(sqlite3.connect(path, timeout=0)) as database:
            try:
                database.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                raise busy from None
            yield
        return
    with writing(path):
        file = path.open("ab")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:  # some network file systems have no locks, which should not stop a run
            pass
        yield


class RunFolder:
    """One rank's files in `--out`. With several ranks a round is first saved as `pending`, and becomes the
    checkpoint once all have saved it, so there is always a round that every rank has."""

    def __init__(self, out: str | Path, rank: int = 0) -> None:
        self.path = path = Path(out).expanduser()
        self.suffix = f".rank{rank}" if rank else ""
        self.checkpoint = path / f"checkpoint{self.suffix}.pt"
        self.pending = path / f"checkpoint{self.suffix}.pending.pt"
        self.shelf = Shelf(path / f".clients{self.suffix}")

    def holds_a_run(self) -> bool:
        results = [] if self.suffix else [self.path / name for name in ("result.json", "model.pt", "metrics.jsonl")]
        return any(path.exists() for path in (self.checkpoint, self.pending, *results))

    def create(self) -> None:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        with locked(self.path / f".lock{self.suffix}"):
            try:
                with writing(self.path):
                    self.shelf.folder.mkdir(exist_ok=True)
                yield
            finally:
                shutil.rmtree(self.shelf.folder, ignore_errors=True)

    def save(self, content: dict[str, Any], pending: bool = False) -> None:
        attachments = {f"clients/{client}.pt": path for client, path in self.shelf.files.items()}
        save_file(self.pending if pending else self.checkpoint, "checkpoint", content, attachments)

    def commit(self) -> None:
        with writing(self.checkpoint):
            os.replace(self.pending, self.checkpoint)

    def saved_rounds(self) -> dict[int, Path]:
        paths = [path for path in (self.pending, self.checkpoint) if path.exists()]
        return {len(load_file(path, "checkpoint")["metrics"]): path for path in paths}

    def restore(self, path: Path) -> None:
        """Make `path` the checkpoint, and put the private states in it on the shelf."""
        if path == self.pending:
            self.commit()
        self.pending.unlink(missing_ok=True)
        with zipfile.ZipFile(self.checkpoint) as archive:
            clients = list(client_members(archive))
        for client in clients:
            self.shelf[client] = load_private(self.checkpoint, client)
