import pytest
import torch
from helpers import QUICK, classes, market


@pytest.fixture(autouse=True)
def one_seeded_thread():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Re-ID domains a, b, c and t, and classification domains p, q and r. Tests do not change them."""
    root = tmp_path_factory.mktemp("data")
    for seed, name in enumerate("abctpqr"):
        (market if name in "abct" else classes)(root / name, seed)
    return root


@pytest.fixture(scope="session")
def reid(data):
    return [*QUICK, "--data-dir", data, "--sources", "a", "b", "--target", "t"]


@pytest.fixture(scope="session")
def classification(data):
    return [*QUICK, "--data-dir", data, "--sources", "p", "q", "--target", "r"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
