"""Runs survive: kills, signals, full disks, bad files and bad numbers."""

import contextlib
import errno
import io
import os
import pickle
import shlex
import shutil
import signal
import sys
import time
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import ROOT, main, market, metrics, picture, refused, result, same_state, wait_for_round, weights
from processes import Python, posix

import federated
from fedstyle.errors import UserError, exit_status
from fedstyle.models.extractor import Extractor
from fedstyle.trained import load_model
from fedstyle.training import folder

ROUNDS = ["--rounds", 12, "--iters", 1]


@pytest.fixture(scope="module")
def whole(reid, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert main(reid, ROUNDS, "--out", out) == 0
    return out


def assert_same_run(out, whole):
    assert same_state(weights(out), weights(whole)) and metrics(out) == metrics(whole)


def test_killed_again_and_again(reid, whole, out, capsys):
    for round, delay in ((0, 0), (3, 0.02), (6, 0.04)):
        process = Python(ROOT / "run.py", reid, ROUNDS, "--out", out, "--resume")
        wait_for_round(out, round, process)
        time.sleep(delay)
        process.kill()
        assert not (out / "result.json").exists()
    assert main("--resume", "--out", out) == 0  # with no other flags
    assert_same_run(out, whole)


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def short(reid, tmp_path_factory):
    out = tmp_path_factory.mktemp("short")
    assert main(reid, "--iters", 1, "--out", out) == 0
    return out


@pytest.mark.parametrize("moment", range(1, 13))  # two files at the start, four a round, and two at the end
def test_death_before_each_file_lands(moment, reid, short, out, monkeypatch):
    replace, calls = os.replace, []

    def die(source, destination):
        calls.append(destination)
        if len(calls) == moment:
            raise Killed
        replace(source, destination)

    monkeypatch.setattr(os, "replace", die)
    with pytest.raises(Killed):
        main(reid, "--iters", 1, "--out", out)
    assert main(reid, "--iters", 1, "--out", out, "--resume") == 0
    assert_same_run(out, short)
    assert len(list((out / "clients").iterdir())) == 2


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_prints_a_command_that_resumes(number, reid, whole, tmp_path, capsys):
    out = tmp_path / "runs/dacs-t-seed1"
    process = Python(ROOT / "run.py", reid, ROUNDS, cwd=tmp_path)
    wait_for_round(out, 1, process)
    process.send_signal(signal.SIGSTOP)
    assert "another run is using" in refused(capsys, reid, ROUNDS, "--out", out, "--resume")
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    error = process.communicate()[1]
    assert process.poll() == 128 + number and "Traceback" not in error
    python, *command = shlex.split(error.splitlines()[-1])
    assert python == sys.executable and "mAP" in Python(command, cwd=tmp_path).output()
    assert_same_run(out, whole)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_that_is_swallowed_comes_again(number):
    def swallow():
        with contextlib.suppress(BaseException):
            signal.raise_signal(number)

    def in_a_finaliser():
        with mock.patch.object(sys, "unraisablehook", sys.__unraisablehook__):
            weakref.finalize(set(), signal.raise_signal, number)

    def command(lose):
        lose()
        for _ in range(3000):
            time.sleep(0.01)

    assert [exit_status(partial(command, lose)) for lose in (swallow, in_a_finaliser)] == [128 + number] * 2


@pytest.mark.parametrize("write", [1, 5, 20])
def test_an_interrupt_inside_any_save_is_still_an_interrupt(write, reid, out, monkeypatch, capsys):
    class Interrupted(io.BytesIO):
        writes = 0

        def write(self, data):
            self.writes += 1
            if self.writes == write:
                raise KeyboardInterrupt
            return super().write(data)

    save = torch.save
    monkeypatch.setattr(torch, "save", lambda content, file: save(content, Interrupted()))
    assert main(reid, "--out", out) == 130 and "--resume" in capsys.readouterr().err


@posix
def test_a_full_disk_leaves_the_last_checkpoint_whole(reid, short, whole, out, capsys):
    import resource

    shutil.copytree(short, out)
    before, limits = (out / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        message = refused(capsys, reid, ROUNDS, "--out", out, "--resume")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in message and (out / "checkpoint.pt").read_bytes() == before
    assert not list(out.rglob("*partial")) and same_state(weights(out), weights(short))
    assert main(reid, ROUNDS, "--out", out, "--resume") == 0
    assert_same_run(out, whole)


@pytest.mark.parametrize("name", ["clients", "checkpoint.pt", "metrics.jsonl", "model.pt", "result.json"])
def test_a_disk_that_fills_at_any_file_keeps_a_model_and_resumes(name, short, out, capsys, monkeypatch):
    def full(source, destination):
        if name in destination.parts[-2:]:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, destination)

    replace, further = os.replace, ["--resume", "--out", shutil.copytree(short, out), "--rounds", 3]
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        assert "Free some space" in refused(capsys, further)
    assert result(out)["round"] == 2 and load_model(out / "model.pt").round == (3 if name == "result.json" else 2)
    assert main(further) == 0 and result(out)["round"] == len(metrics(out)) == 3


def test_output_folders_that_will_not_do(reid, whole, tmp_path, capsys, monkeypatch):
    assert "already holds a run" in refused(capsys, reid, "--out", whole)
    assert "already holds a run" in refused(capsys, "--evaluate", whole / "model.pt", "--target", "t", "--out", whole)
    assert "cannot write" in refused(capsys, reid, "--out", picture(tmp_path / "file") / "out")
    shutil.copy(whole / "model.pt", tmp_path)
    assert "no checkpoint.pt" in refused(capsys, reid, "--out", tmp_path, "--resume")

    def read_only(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(folder.tempfile, "TemporaryFile", read_only)
    assert "Read-only" in refused(capsys, reid, "--out", tmp_path / "new")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr 0.1", "--lr was 0.05 and is 0.1"),
        ("--method fedpav", "--method was dacs and is fedpav"),
        ("--rounds 5", "Give --rounds 12 or more"),
        ("--sources b a", "source 1 has changed"),
        ("--target c", "target has changed"),
    ],
)
def test_resuming_with_changes_is_refused(flags, message, reid, whole, capsys):
    assert message in refused(capsys, reid, ROUNDS, flags.split(), "--out", whole, "--resume")
    assert (whole / "result.json").exists()


def test_data_may_move_but_not_change(reid, tmp_path, out, capsys):
    assert main(reid, "--sources", market(tmp_path / "here", 9), "--out", out) == 0
    flags = [*reid, "--sources", (tmp_path / "here").rename(tmp_path / "there"), "--out", out, "--resume"]
    assert main(flags, "--rounds", 3, "--cache-gb", 0) == 0
    picture(next((tmp_path / "there/bounding_box_train").iterdir()), 77)
    assert "source 1 has changed" in refused(capsys, flags, "--rounds", 4)


@pytest.mark.parametrize("what", ["loss", "upload"])
def test_non_finite_numbers_are_never_averaged(what, reid, out, capsys, monkeypatch):
    turns = []

    def finish(client):
        turns.append(client)
        poison = torch.inf if len(turns) == 4 else 0
        client.model.extractor.neck.running_var[0] += poison if what == "upload" else 0
        return {"extra": torch.tensor(poison if what == "loss" else 0.0)}

    monkeypatch.setattr(federated.Client, "finish", finish)
    assert f"round 2, client b: non-finite {what}" in refused(capsys, reid, "--method", "fedpav", "--out", out)
    saved = torch.load(out / "checkpoint.pt", weights_only=True)
    assert len(saved["metrics"]) == 1 and all(value.isfinite().all() for value in saved["server"].values())


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA"), None])
def test_running_out_of_memory_names_flags(error, reid, out, capsys, monkeypatch):
    def exhaust(*_):
        raise error or torch.empty(2**60)

    monkeypatch.setattr(Extractor, "trunk", exhaust)
    assert "--batch-size" in refused(capsys, reid, "--out", out)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["model.pt", "checkpoint.pt"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "foreign", "swapped", "newer", "code", "pickle"])
def test_bad_saved_files(damage, name, reid, data, whole, out, capsys):
    if (damage, name) == ("swapped", "model.pt"):  # a checkpoint can be scored, but a client's state can't
        damage = "client"
    shutil.copytree(whole, out)
    path, raw = out / name, (out / name).read_bytes()
    other = (out / ("model.pt" if name == "checkpoint.pt" else "checkpoint.pt")).read_bytes()
    middle = len(raw) // 2
    flipped = raw[:middle] + bytes([raw[middle] ^ 255]) + raw[middle + 1 :]
    as_bytes = dict(
        empty=b"", truncated=raw[:middle], flipped=flipped, swapped=other, pickle=pickle.dumps(Payload(out / "ran"))
    )
    as_objects = dict(foreign={"w": torch.ones(1)}, newer=torch.load(path) | {"version": 3}, code=Payload(out / "ran"))
    as_bytes["client"] = next((out / "clients").iterdir()).read_bytes()
    if damage in as_bytes:
        path.write_bytes(as_bytes[damage])
    else:
        torch.save(as_objects[damage], path)
    flags = (
        ["--evaluate", path, "--target", data / "t"]
        if name == "model.pt"
        else [*reid, *ROUNDS, "--out", out, "--resume"]
    )
    message = refused(capsys, flags)
    assert str(path) in message and ("Upgrade" if damage == "newer" else "not a fedstyle") in message
    assert not (out / "ran").exists()


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_bad_client_state_is_named(damage, short, out, capsys):
    path = next((shutil.copytree(short, out) / "clients").iterdir())
    path.write_bytes(path.read_bytes()[:-100]) if damage == "truncated" else path.unlink()
    assert str(path) in refused(capsys, "--resume", "--out", out, "--rounds", 3)


def test_thirty_clients_are_not_thirty_models(classification, out, monkeypatch):
    alive, begin, seen = [], federated.Client.begin, weakref.WeakSet()

    def count(client, received):
        seen.update(t.untyped_storage() for t in client.state_dict().values() if t.shape == (128, 128, 3, 3))
        alive.append(len(seen))
        begin(client, received)

    monkeypatch.setattr(federated.Client, "begin", count)
    assert main(classification, "--clients", 12, "--rounds", 1, "--iters", 1, "--out", out) == 0
    # f_G and f_L; the three held f_L; and those of two clients that may await the disk
    assert len(alive) == 12 and 2 <= min(alive) <= max(alive) <= 9


def test_nothing_needs_posix_modules_or_fork(reid, out, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.delattr(os, "fork", raising=False)
    out.mkdir()
    with folder.RunFolder(out).claim():
        assert "another run is using" in refused(capsys, reid, "--out", out)
    assert main(reid, "--out", out, "--cache-gb", 0, "--workers", 2) == 0
    assert not any(
        "os.fork" in path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.py"), *ROOT.glob("fedstyle/**/*.py")]
    )


@pytest.mark.parametrize("damage", ["missing", "truncated", "flipped"])
def test_a_client_state_that_is_damaged_during_the_run_is_never_trained_from(damage, tmp_path):
    shelf = folder.PrivateStates(tmp_path)
    for client in range(4):  # three stay in memory
        shelf[client] = {"w": torch.ones(10_000)}
    raw = (path := shelf.files[3]).read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(raw[:-100] if damage == "truncated" else raw[:20_000] + b"\x01" + raw[20_001:])
    with pytest.raises(UserError, match=path.name):
        shelf[3]
