"""Imports run one way, and a name has one meaning."""

import ast
import subprocess
import sys
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "merge3d", *ROOT.glob("server/merge3d_*"), *ROOT.glob("clients/merge3d_*")]
TREES = {
    ".".join(file.relative_to(package.parent).with_suffix("").parts): ast.parse(file.read_text())
    for package in PACKAGES
    for file in package.rglob("*.py")
}


def imports(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers(*packages):
    return {m for m in TREES for name in imports(m) if name.partition(".")[0] in packages}


def test_no_two_folders_import_each_other():
    def folder(name):
        return ".".join(name.split(".")[:2])

    needs = defaultdict(set)
    for module in TREES:
        needs[folder(module)] |= set(map(folder, imports(module))) - {folder(module)}
    order = list(TopologicalSorter(needs).static_order())
    assert order.index("merge3d.media") < order.index("merge3d.capture")
    above = importers("merge3d_server", "merge3d_client", "merge3d_cli")
    assert not [module for module in above if module.startswith("merge3d.")]


def test_only_the_adapters_import_vllm_and_only_the_api_knows_http():
    assert importers("vllm") == {f"merge3d_server.adapters.{name}" for name in ("api", "engine")}
    assert all(m.startswith("merge3d_server.api.") for m in importers("fastapi", "starlette"))


def test_no_two_classes_share_a_name():
    nodes = [node for tree in TREES.values() for node in tree.body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    # The client's is the documented handle of a stored scene, and the library's is its pixels.
    assert [name for name, count in names.items() if count > 1] == ["Scene"]


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        pytest.param("merge3d_server.encoding.process", "vllm", marks=pytest.mark.heavy),
        ("merge3d_cli.main", "torch"),
    ],
)
def test_a_process_does_without(module, absent):
    code = f"import sys, {module}; sys.exit({absent!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
