"""Imports run one way, by the layers of docs/code.md."""

import ast
import graphlib
import re

from helpers import ROOT

PIECES, ALGORITHMS, MODEL, METHODS, DATA, RUNS, COMMANDS = range(7)
MAY_IMPORT = {
    PIECES: set(),
    ALGORITHMS: {PIECES, "federated"},
    MODEL: {PIECES, MODEL},
    METHODS: {PIECES, ALGORITHMS, MODEL, METHODS, "settings", "errors"},
    DATA: {DATA, "errors"},
    RUNS: set(range(COMMANDS)),
    COMMANDS: set(range(COMMANDS + 1)),
}
INSIDE_A_CALL = {MODEL: {DATA, "errors"}}  # so that such a file imports without them
FORWARDS = {  # released names, whose few lines are all that may point upwards
    ("federated", "warn_of_untrained"),
    ("reid_model", "save_model"),
    ("reid_model", "load_model"),
    ("experiment", "train"),
}


def layers():
    sections = (ROOT / "docs/code.md").read_text(encoding="utf-8").split("\n## ")[1:8]
    return {
        name: layer for layer, text in enumerate(sections) for name in re.findall(r"^\| `(\w+)(?:\.py|/)`", text, re.M)
    }


def imports(module):
    """(module, whether it is inside a call), less those for type annotations alone and those that forward."""
    for top in ast.parse((ROOT / f"{module}.py").read_text(encoding="utf-8")).body:
        if (module, getattr(top, "name", "")) in FORWARDS:
            assert top.end_lineno - top.lineno < 8
        elif not (isinstance(top, ast.If) and ast.unparse(top.test) == "TYPE_CHECKING"):
            for node in ast.walk(top):
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                names += [node.module] if isinstance(node, ast.ImportFrom) else []
                yield from ((name.partition(".")[0], node is not top) for name in names)


def test_every_module_is_mapped_and_imports_only_what_its_layer_may():
    layer_of, graph = layers(), {}
    modules = {path.stem for path in ROOT.glob("*.py")} - {"setup", "test_all"}
    assert modules == layer_of.keys() - {"setup", "test_all", "deploy", "examples"}
    for module in modules:
        for other, inside in imports(module):
            if other in layer_of:
                allowed = MAY_IMPORT[layer_of[module]] | (
                    INSIDE_A_CALL.get(layer_of[module], set()) if inside else set()
                )
                assert other in allowed or layer_of[other] in allowed, f"{module} imports {other}"
                graph.setdefault(module, set()).add(other)
    assert "federated" in graph["dacs"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle
