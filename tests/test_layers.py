"""Imports follow the layers of docs/architecture.md."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imports():
    """Return the modules or packages that each one of fastproto's top level imports."""
    graph = defaultdict(set)
    for path in (ROOT / "fastproto").rglob("*.py"):
        name = path.relative_to(ROOT).parts[1].removesuffix(".py")
        graph[name] |= set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fastproto"):
                graph[name] |= {*node.module.split(".")[1:2]} or {x.name for x in node.names}
    names = set(graph) - {"__init__", "__main__"}
    return {name: graph[name] & names - {name} for name in names}


def test_imports_point_down_the_table_and_form_no_cycle():
    section = (ROOT / "docs" / "architecture.md").read_text().split("## Layers")[1].split("##")[0]
    rows = [re.findall(r"`(\w+)/?`", row) for row in re.findall(r"^\| (`.*?) \|", section, re.M)]
    depth, graph = {name: at for at, row in enumerate(rows) for name in row}, imports()
    assert set(graph) == set(depth) - {"csrc"}
    assert [(a, b) for a in graph for b in graph[a] if depth[b] < depth[a]] == []
    graphlib.TopologicalSorter(graph).prepare()
