"""Real processes on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from helpers import ONE_THREAD, ROOT, main, metrics, private, same_state, start, wait_for_round, weights, words

from federated import Link
from methods import METHODS
from ranks import ranks_of_clients, sources_of_rank
from settings import Settings

LOOPBACK = ONE_THREAD | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
pytestmark = pytest.mark.skipif(os.name != "posix", reason="names the loopback interface and sends POSIX signals")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture
def launch():
    """Start one process for each list of flags, as if on separate hosts."""
    started = []

    def launch(*flags_of_ranks):
        env = LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(len(flags_of_ranks))}
        started.extend(start(flags, env=env | {"RANK": str(rank)}) for rank, flags in enumerate(flags_of_ranks))
        return started[-len(flags_of_ranks) :]

    yield launch
    for process in started:
        process.kill()
        process.wait()


def ended(processes):
    errors = [process.communicate(timeout=120)[1] for process in processes]
    return [process.returncode for process in processes], errors


def torchrun(ranks, script, *flags):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    done = subprocess.run(
        [sys.executable, *words(launcher, script, *flags)], env=LOOPBACK, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_torchrun_with_more_ranks_than_sources(classification, tmp_path, out):
    flags = [*classification, "--method", "dacs+stablefdg", "--clients", 5, "--per-round", 2, "--rounds", 3]
    assert torchrun(3, ROOT / "run.py", flags, "--out", out).count("accuracy") == 1
    assert main(flags, "--out", tmp_path / "alone") == 0
    assert same_state(weights(out), weights(tmp_path / "alone")) and metrics(out) == metrics(tmp_path / "alone")


EVERY_METHOD = """
import contextlib, sys, torch
sys.path.insert(0, sys.argv[1])
import ranks, run
with ranks.connect(torch.device("cpu"), 60) as link:
    ranks.connect = lambda *_: contextlib.nullcontext(link)  # one connection serves every run
    for method in sys.argv[3].split():
        assert run.main([*sys.argv[4:], "--method", method, "--out", f"{sys.argv[2]}/{method}"]) == 0
"""


def test_every_federated_method_matches_the_single_process(reid, tmp_path, out):
    methods, flags = [name for name, cls in METHODS.items() if cls.federated], [*reid, "--sources", "a", "b", "c"]
    (tmp_path / "every.py").write_text(EVERY_METHOD)
    torchrun(2, tmp_path / "every.py", ROOT, out, " ".join(methods), flags)
    for method in methods:
        assert main(flags, "--method", method, "--out", tmp_path / method) == 0
        assert same_state(weights(out / method), weights(tmp_path / method)), method


def test_hosts_that_see_only_their_own_data_survive_a_killed_and_a_frozen_rank(reid, data, tmp_path, launch):
    flags, hosts = [*reid, "--rounds", 14], [tmp_path / "host0", tmp_path / "host1"]
    for host, names in zip(hosts, ("at", "b"), strict=True):
        for name in names:
            shutil.copytree(data / name, host / name)
    of_ranks = [[*flags, "--data-dir", host, "--out", host / "out", "--resume", "--rank-timeout", 5] for host in hosts]
    for round, victim, number in ((2, 1, signal.SIGKILL), (6, 0, signal.SIGSTOP)):
        processes = launch(*of_ranks)
        wait_for_round(hosts[0] / "out", round, processes[0])
        processes[victim].send_signal(number)
        (status,), (error,) = ended([processes[1 - victim]])
        assert status == 1 and "--resume" in error and "Traceback" not in error
        processes[victim].kill()
        processes[victim].wait()
    assert ended(launch(*of_ranks))[0] == [0, 0]
    assert main(flags, "--out", tmp_path / "alone") == 0
    assert same_state(weights(hosts[0] / "out"), weights(tmp_path / "alone"))
    assert metrics(hosts[0] / "out") == metrics(tmp_path / "alone")
    assert private(hosts[0] / "out", 1) == {}
    assert same_state(private(hosts[1] / "out", 1, "checkpoint.rank1.pt"), private(tmp_path / "alone", 1))

    # Rank 0 made round 15 its checkpoint, while rank 1 died with it still pending.
    behind = (hosts[1] / "out/checkpoint.rank1.pt").read_bytes()
    assert ended(launch(*([*each, "--rounds", 15] for each in of_ranks)))[0] == [0, 0]
    (hosts[1] / "out/checkpoint.rank1.pt").rename(hosts[1] / "out/checkpoint.rank1.pending.pt")
    (hosts[1] / "out/checkpoint.rank1.pt").write_bytes(behind)
    statuses, errors = ended(launch(*([*each, "--rounds", 15] for each in of_ranks)))
    assert statuses == [0, 0] and all("resuming after round 15" in error for error in errors)


JOINING = """
import sys, time, torch, ranks
if sys.argv[1] == "before the first exchange":
    ranks.Ranks.gather = lambda *_: time.sleep(300)
elif sys.argv[1] == "before the process group":
    ranks.dist.init_process_group = lambda *_, **__: time.sleep(300)
else:
    ranks.JOIN_SECONDS = 3
with ranks.connect(torch.device("cpu"), 1):
    pass
"""


@pytest.mark.parametrize("hangs", ["before it starts", "before the process group", "before the first exchange"])
def test_a_rank_that_never_joins_is_not_waited_for(hangs):
    env = LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2", "PYTHONPATH": str(ROOT)}
    scripts = ["waits"] if hangs == "before it starts" else ["waits", hangs]
    processes = [
        subprocess.Popen([sys.executable, "-c", JOINING, how], env=env | {"RANK": str(i)}, stderr=subprocess.PIPE)
        for i, how in enumerate(scripts)
    ]
    try:
        (status,), (error,) = ended(processes[:1])
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert status == 1 and b"did not join within 3 s" in error and b"Traceback" not in error


def test_the_target_cannot_be_another_ranks_source(reid, data, out, launch):
    flags = [*reid, "--sources", "a", data / "t", "--out", out]
    statuses, errors = ended(launch(flags, flags))
    assert statuses == [2, 2] and all("the same folder" in error for error in errors)


def test_one_ranks_mistake_stops_all_with_its_message(reid, tmp_path, out, launch):
    statuses, errors = ended(launch([*reid, "--out", out], [*reid, "--out", out, "--data-dir", tmp_path]))
    assert statuses == [2, 2] and all("rank 1: cannot find b" in error for error in errors)


@pytest.mark.parametrize(("size", "sources", "clients"), [(2, 3, 3), (3, 3, 30), (4, 3, 30), (8, 3, 9), (2, 1, 4)])
def test_every_rank_has_clients_and_opens_just_their_sources(size, sources, clients):
    link = Link()
    link.size = size
    ranks = ranks_of_clients(link, Settings(sources=("x",) * sources, clients=clients))
    for link.rank in range(size):
        needed = {client * sources // clients for client in range(clients) if ranks[client] == link.rank}
        assert needed and needed == set(sources_of_rank(link, sources, everything=False))
