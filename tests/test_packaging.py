"""Pieces copied alone, and the installed package."""

import ast
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ONE_THREAD, ROOT, result, words

PIECES = ["stm", "losses", "style", "attention", "evaluate", "augment", "snr", "perturb", "federated"]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *words(*arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_piece_runs_its_docstring_alone_in_an_empty_folder(tmp_path):
    for piece in PIECES:
        (tmp_path / piece).mkdir()
        shutil.copy(ROOT / f"{piece}.py", tmp_path / piece)
    program = f"""
import doctest, sys
for piece in {PIECES}:
    sys.path.insert(0, piece)
    failed, attempted = doctest.testmod(__import__(piece))
    assert attempted and not failed, piece
    del sys.modules[sys.path.pop(0)]
"""
    python("-I", "-c", program, cwd=tmp_path)


@pytest.mark.parametrize("piece", PIECES)
def test_a_piece_imports_only_torch_numpy_and_the_standard_library(piece):
    for node in ast.parse((ROOT / f"{piece}.py").read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or node.names[0].name
            assert module.split(".")[0] in {"torch", "numpy", *sys.stdlib_module_names}


def test_the_wheel_is_one_package_and_its_command_runs_anywhere(reid, tmp_path):
    source, site, elsewhere = tmp_path / "source", tmp_path / "site", tmp_path / "elsewhere"
    shutil.copytree(ROOT, source, ignore=lambda _, names: [name for name in names if (ROOT / name).is_dir()])
    pip = ["--no-deps", "--no-index", "--no-build-isolation"]
    python("-m", "pip", "wheel", pip, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == {
        "fedstyle"
    }
    python("-m", "pip", "install", pip, "--target", site, wheel)
    elsewhere.mkdir()
    for name in (path.name for path in ROOT.glob("*.py")):
        (elsewhere / name).write_text("raise SystemExit('a user file of the same name was imported')")
    options = {"cwd": elsewhere, "env": ONE_THREAD | {"PYTHONPATH": str(site)}}
    python(next(site.glob("*/fedstyle*")), reid, "--out", "out", **options)
    assert "mAP" in result(elsewhere / "out")
    python(
        "-c", "from fedstyle import bench, figures, reid_model, sweep; reid_model.load_model('out/model.pt')", **options
    )
