"""Packaging. The checkout is flat, and an install is the one package `fedstyle`: as each module is copied into it,
`from stm import STM` becomes `from fedstyle.stm import STM`."""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

MODULES = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - {"setup", "test_all"})


class BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            raise SystemExit("fedstyle has no editable install. In a checkout, use `python run.py`; or `pip install .`")
        package = Path(self.build_lib, "fedstyle")
        package.mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").write_text('"""Federated domain generalization."""\n')
        for module in MODULES:
            text = Path(f"{module}.py").read_text(encoding="utf-8")
            text = re.sub(rf"(?m)^( *)from ({'|'.join(MODULES)}) import", r"\1from fedstyle.\2 import", text)
            text = re.sub(rf"(?m)^( *)import ({'|'.join(MODULES)})$", r"\1from fedstyle import \2", text)
            (package / f"{module}.py").write_text(text, encoding="utf-8")


setup(cmdclass={"build_py": BuildPackage})
