"""Imports point down the list of packages, and the lower ones are plain PyTorch."""

import ast

from support import ROOT

ORDER = ["cli", "modules", "callbacks", "data", "report", "pack", "packnet", "distill", "norm", "networks"]


def imports(file):
    tree = ast.parse(file.read_text())
    tree.body = [n for n in tree.body if not (isinstance(n, ast.If) and "TYPE_CHECKING" in ast.dump(n.test))]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    files = list((ROOT / "src/packlight").glob("*/*.py"))
    assert files
    for file in files:
        level = ORDER.index(file.parent.name)
        banned = [f"packlight.{name}." for name in ORDER[:level]] + ["lightning."] * (
            level >= ORDER.index("pack")
        )
        assert [name for name in imports(file) if f"{name}.".startswith(tuple(banned))] == [], file
