"""Who may change an extent, and what the scheduler half may import."""

import ast
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import strata_vllm
from strata_vllm.cache.extent import Extent

PACKAGE = Path(strata_vllm.__file__).parent
FIELDS = {field.name for field in fields(Extent)}
# Objects of other classes that have a field of the same name.
NOT_EXTENTS = {"self", "copy", "handshake", "request", "segment"}
LIST_CHANGES = {"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"}


def changed_attributes(tree):
    """Those that are assigned to, deleted, or changed in place as lists."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            yield node.value if isinstance(node, ast.Subscript) else node
        elif isinstance(node, ast.Attribute) and node.attr in LIST_CHANGES:
            yield node.value


def changes_of_extents(path):
    return {
        ast.unparse(node)
        for node in changed_attributes(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr in FIELDS
        and ast.unparse(node.value) not in NOT_EXTENTS
    }


def test_only_the_manager_changes_an_extent():
    sources = [path for path in PACKAGE.rglob("*.py") if "strata_vllm.cache" in path.read_text()]
    sources += PACKAGE.glob("scheduler/*.py")
    changes = {str(path.relative_to(PACKAGE)): changes_of_extents(path) for path in sources}

    assert {"extent.pins", "extent.slots", "extent.file"} <= changes.pop("cache/manager.py")
    assert {path: found for path, found in changes.items() if found} == {}


def test_the_scheduler_half_imports_neither_torch_nor_vllm(tmp_path):
    check = "import sys, strata_vllm.scheduler.planner; print({'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], cwd=tmp_path) == b"set()\n"
