"""Packaging. The checkout is flat, and an install is the one package `fedstyle`: as each module is copied into it,
`from stm import STM` becomes `from fedstyle.stm import STM`, and deploy/ becomes `fedstyle.deploy`. Any other file
beside the modules stays behind."""

import ast
import shutil
from pathlib import Path
from typing import Any

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
ENTRIES = ["run", "sweep", "figures", "bench"]  # the package is these, deploy/, and all that they import


def deployed() -> set[str]:
    return {f"deploy.{path.stem}".removesuffix(".__init__") for path in ROOT.glob("deploy/*.py")}


def file_of(module: str) -> str:
    return "deploy/__init__.py" if module == "deploy" else f"{module.replace('.', '/')}.py"


def is_ours(name: str) -> bool:
    return name in ({path.stem for path in ROOT.glob("*.py")} - {"setup", "test_all"}) | deployed()


def is_here(name: str) -> bool:
    top = name.partition(".")[0]
    return (ROOT / f"{top}.py").is_file() or any((ROOT / top).glob("*.py"))


def imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__", "run_module")):
        values = [*node.args, *(keyword.value for keyword in node.keywords)][:1]
        return [str(value.value) for value in values if isinstance(value, ast.Constant)]
    return []


def packaged(node: ast.Import | ast.ImportFrom) -> str:
    if isinstance(node, ast.ImportFrom):
        return f"from fedstyle.{ast.unparse(node).removeprefix('from ')}"
    return "; ".join(f"{'from fedstyle ' * is_ours(alias.name)}import {ast.unparse(alias)}" for alias in node.names)


def convert(module: str) -> tuple[bytes, set[str]]:
    """The module as it is installed, and those of ours that it imports."""
    source = (ROOT / file_of(module)).read_bytes()
    lines, needed = source.splitlines(keepends=True), set()
    nodes: list[Any] = [node for node in ast.walk(ast.parse(source)) if imported_by(node)]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        names = {name for name in imported_by(node) if name.startswith(".") or is_here(name)}
        dotted = isinstance(node, ast.Import) and any("." in name for name in names)
        if names and (dotted or isinstance(node, ast.Call) or not all(map(is_ours, names))):
            raise SystemExit(
                f"{file_of(module)}, line {node.lineno}: `{ast.unparse(node)}` would not work once installed. "
                "Write `import MODULE` or `from MODULE import NAME`, and in deploy/ `from deploy import MODULE`."
            )
        if names:
            before, after = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
            lines[node.lineno - 1 : node.end_lineno] = [before + packaged(node).encode() + after]
            needed |= names
    return b"".join(lines), needed


def convert_all() -> dict[str, bytes]:
    modules, waiting = {}, set(ENTRIES) | deployed()
    while waiting:
        module = waiting.pop()
        modules[module], needed = convert(module)
        waiting |= needed - modules.keys()
    return modules


MODULES = sorted(convert_all())


class BuildPackage(build_py):
    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        """What a source distribution holds."""
        return [(package, module, file_of(module)) for module in MODULES]

    def run(self) -> None:
        if self.editable_mode:
            raise SystemExit("fedstyle has no editable install. In a checkout, use `python run.py`; or `pip install .`")
        package = Path(self.build_lib, "fedstyle")
        shutil.rmtree(package, ignore_errors=True)  # an earlier build's
        (package / "deploy").mkdir(parents=True)
        (package / "__init__.py").write_text('"""Federated domain generalization."""\n')
        for module in MODULES:
            (package / file_of(module)).write_bytes(convert(module)[0])


if __name__ == "__main__":
    setup(cmdclass={"build_py": BuildPackage})
