"""Pieces copied alone, and the installed package."""

import ast
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from helpers import ONE_THREAD, ROOT, result, words

import setup

PIECES = ["stm", "losses", "style", "attention", "evaluate", "augment", "snr", "perturb", "federated"]
PIECES += ["prototypes", "whitening"]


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


def test_the_package_is_the_modules_that_git_tracks():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    listed = subprocess.check_output(["git", "ls-files", ":(glob)*.py", "deploy/*.py"], cwd=ROOT, text=True).split()
    tracked, packaged = set(listed) - {"setup.py", "test_all.py"}, set(map(setup.file_of, setup.MODULES))
    assert not tracked - packaged, "no command imports these: add them to ENTRIES in setup.py"
    assert not packaged - tracked, "a module imports these: git add them"


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Of a module with this text, beside stm.py, test_all.py, examples/own.py and deploy/own.py."""
    monkeypatch.setattr(setup, "ROOT", tmp_path)
    (tmp_path / "examples").mkdir()
    (tmp_path / "deploy").mkdir()
    for name in ("stm.py", "test_all.py", "examples/own.py", "deploy/__init__.py", "deploy/own.py"):
        (tmp_path / name).touch()

    def convert(text):
        (tmp_path / "module.py").write_bytes(text.encode())
        return setup.convert("module")[0].decode()

    return convert


@pytest.mark.parametrize(
    ("flat", "installed"),
    [
        ("import stm as s  # why\n", "from fedstyle import stm as s  # why\n"),
        ("from deploy import own", "from fedstyle.deploy import own"),
        ("from deploy.own import Own", "from fedstyle.deploy.own import Own"),
        ("import os, stm", "import os; from fedstyle import stm"),
        ("if 'é': import stm; from stm import *", "if 'é': from fedstyle import stm; from fedstyle.stm import *"),
        ("def f():\n\tfrom  stm import (\n a as b,\n)\nf()", "def f():\n\tfrom fedstyle.stm import a as b\nf()"),
        ('"""\nimport stm\n"""\nimport stm2', '"""\nimport stm\n"""\nimport stm2'),
    ],
)
def test_every_form_of_import_statement_is_rewritten(flat, installed, convert):
    assert convert(flat) == installed


@pytest.mark.parametrize(
    "line",
    [
        "importlib.import_module('stm')",
        "__import__(name='stm')",
        "from . import stm",
        "import stm.part",
        "import deploy.own",
        "from deploy.missing import Own",
        "import test_all",
        "from examples.own import Own",
    ],
)
def test_an_import_that_would_break_the_install_stops_the_build(line, convert):
    with pytest.raises(SystemExit, match=r"module\.py, line 2"):
        convert(f"import os\n{line}")


def test_the_wheel_is_one_package_and_its_command_runs_anywhere(reid, tmp_path):
    source, site, elsewhere = tmp_path / "source", tmp_path / "site", tmp_path / "elsewhere"
    shutil.copytree(ROOT, source, ignore=lambda _, names: [name for name in names if (ROOT / name).is_dir()])
    shutil.copytree(ROOT / "deploy", source / "deploy")
    (source / "build/lib/fedstyle").mkdir(parents=True)
    for stray in ("mine.py", "build/lib/fedstyle/mine.py"):
        (source / stray).touch()
    build = "from setuptools import build_meta as b; b.build_sdist('..'); b.build_wheel('..')"
    python("-c", build, cwd=source)
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    files = set(map(setup.file_of, setup.MODULES))
    with zipfile.ZipFile(wheel) as built, tarfile.open(sdist) as sources:
        shipped = {name for name in built.namelist() if ".dist-info" not in name}
        assert shipped == {f"fedstyle/{name}" for name in files | {"__init__.py"}}
        assert {name.split("/", 1)[1] for name in sources.getnames() if name.endswith(".py")} == files | {"setup.py"}
    pip = ["--no-deps", "--no-index", "--no-compile"]
    python("-m", "pip", "install", pip, "--target", site, wheel)
    elsewhere.mkdir()
    for name in ("deploy.py", *(path.name for path in ROOT.glob("*.py"))):
        (elsewhere / name).write_text("raise SystemExit('a user file of the same name was imported')")
    options = {"cwd": elsewhere, "env": ONE_THREAD | {"PYTHONPATH": str(site)}}
    python(next(site.glob("*/fedstyle")), reid, "--out", "out", **options)
    assert "mAP" in result(elsewhere / "out")
    program = """
from importlib.metadata import distribution
from fedstyle import bench, deploy, figures, reid_model, sweep
reid_model.load_model("out/model.pt")
assert all(callable(script.load()) for script in distribution("fedstyle").entry_points)
"""
    python("-c", program, **options)
