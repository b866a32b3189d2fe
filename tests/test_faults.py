"""Runs survive: kills, signals, full disks, bad files and bad numbers."""

import errno
import gc
import io
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import (
    ONE_THREAD,
    ROOT,
    main,
    market,
    metrics,
    picture,
    refused,
    same_state,
    start,
    wait_for_round,
    weights,
)

import checkpoint
import federated
from reid_model import Extractor

ROUNDS = ["--rounds", 12]
posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@pytest.fixture(scope="module")
def whole(reid, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert main(reid, ROUNDS, "--out", out) == 0
    return out


def assert_same_run(out, whole):
    assert same_state(weights(out), weights(whole)) and metrics(out) == metrics(whole)


def test_killed_again_and_again(reid, whole, out, capsys):
    for round, delay in ((0, 0), (3, 0.03), (6, 0.07)):
        process = start(reid, ROUNDS, "--out", out, "--resume")
        wait_for_round(out, round, process)
        time.sleep(delay)
        process.kill()
        process.communicate()
        assert not (out / "result.json").exists()
    assert main("--resume", "--out", out) == 0  # with no other flags
    assert_same_run(out, whole)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("moment", range(1, 9))
def test_death_before_each_file_lands(moment, reid, tmp_path, out, monkeypatch):
    replace, calls = os.replace, []

    def die(source, destination):
        calls.append(destination)
        if len(calls) == moment:
            raise Killed
        replace(source, destination)

    assert main(reid, "--out", tmp_path / "whole") == 0
    monkeypatch.setattr(os, "replace", die)
    with pytest.raises(Killed):
        main(reid, "--out", out)
    assert main(reid, "--out", out, "--resume") == 0
    assert_same_run(out, tmp_path / "whole")


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_prints_a_command_that_resumes(number, reid, whole, tmp_path, capsys):
    out = tmp_path / "runs/dacs-t-seed1"
    process = start(reid, ROUNDS, cwd=tmp_path)
    wait_for_round(out, 1, process)
    process.send_signal(signal.SIGSTOP)
    assert "another run is using" in refused(capsys, reid, ROUNDS, "--out", out, "--resume")
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    error = process.communicate()[1]
    assert process.returncode == 128 + number and "Traceback" not in error
    subprocess.run(shlex.split(error.splitlines()[-1]), cwd=tmp_path, env=ONE_THREAD, check=True, capture_output=True)
    assert_same_run(out, whole)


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
@pytest.mark.parametrize("limit", [300_000, 2_000_000])  # a client's state does not fit; the checkpoint does not
def test_a_full_disk_leaves_the_last_checkpoint_whole(limit, reid, whole, out, capsys):
    import resource

    assert main(reid, "--out", out) == 0
    before, limits = (out / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        message = refused(capsys, reid, ROUNDS, "--out", out, "--resume")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in message and (out / "checkpoint.pt").read_bytes() == before
    assert not list(out.glob("*partial"))
    assert main(reid, ROUNDS, "--out", out, "--resume") == 0
    assert_same_run(out, whole)


def test_output_folders_that_will_not_do(reid, whole, tmp_path, capsys, monkeypatch):
    assert "already holds a run" in refused(capsys, reid, "--out", whole)
    assert "already holds a run" in refused(capsys, "--evaluate", whole / "model.pt", "--target", "t", "--out", whole)
    assert "cannot write" in refused(capsys, reid, "--out", picture(tmp_path / "file") / "out")
    shutil.copy(whole / "model.pt", tmp_path)
    assert "no checkpoint.pt" in refused(capsys, reid, "--out", tmp_path, "--resume")

    def read_only(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(checkpoint.tempfile, "TemporaryFile", read_only)
    assert "Read-only" in refused(capsys, reid, "--out", tmp_path / "new")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr 0.1", "--lr was 0.05 and is 0.1"),
        ("--method fedpav", "--method was dacs and is fedpav"),
        ("--rounds 5", "--rounds was 12 and is 5"),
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
    shutil.copytree(whole, out)
    path, raw = out / name, (out / name).read_bytes()
    other = (out / ("model.pt" if name == "checkpoint.pt" else "checkpoint.pt")).read_bytes()
    middle = len(raw) // 2
    flipped = raw[:middle] + bytes([raw[middle] ^ 255]) + raw[middle + 1 :]
    as_bytes = dict(
        empty=b"", truncated=raw[:middle], flipped=flipped, swapped=other, pickle=pickle.dumps(Payload(out / "ran"))
    )
    as_objects = dict(foreign={"w": torch.ones(1)}, newer=torch.load(path) | {"version": 2}, code=Payload(out / "ran"))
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


def test_thirty_clients_are_not_thirty_models(classification, out, monkeypatch):
    alive, begin = [], federated.Client.begin

    def count(client, received):
        gc.collect()
        tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
        alive.append(len({t.data_ptr() for t in tensors if t.shape == (128, 128, 3, 3)}))
        begin(client, received)

    monkeypatch.setattr(federated.Client, "begin", count)
    assert main(classification, "--clients", 12, "--rounds", 1, "--out", out) == 0
    assert len(alive) == 12 and max(alive[4:]) <= max(alive[:4])


def test_nothing_needs_posix_modules_or_fork(reid, out, capsys, monkeypatch):
    for module in ("fcntl", "resource"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delattr(os, "fork", raising=False)
    out.mkdir()
    with checkpoint.RunFolder(out).claim():
        assert "another run is using" in refused(capsys, reid, "--out", out)
    assert main(reid, "--out", out, "--cache-gb", 0, "--workers", 2) == 0
    assert not any("os.fork" in path.read_text(encoding="utf-8") for path in ROOT.glob("*.py"))
