"""What the source may import, and which of vLLM's internals it may use. Read from its syntax."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "strata_vllm"
COMPAT = PACKAGE / "vllm_compat"
SOURCES = {
    path: list(ast.walk(ast.parse(path.read_text())))
    for path in [*PACKAGE.rglob("*.py"), *ROOT.glob("triton_kernels/*.py")]
}
# Functions whose string arguments name a member of one of vLLM's objects.
BY_NAME = {"call_before", "call_after", "callers", "find_caller"}
DISTRIBUTIONS = {"cuda": "cuda-bindings", "kvikio": "kvikio-cu13"}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_only_vllm_compat_imports_vllm():
    """The connector needs its base class. cpu_engine/ is exempt: it is a vLLM platform plugin."""
    found = {
        (str(path.relative_to(PACKAGE)), name)
        for path, nodes in SOURCES.items()
        if COMPAT not in path.parents and PACKAGE / "cpu_engine" not in path.parents
        for name in imports(nodes)
        if name.partition(".")[0] == "vllm"
    }
    assert found == {("connector.py", "vllm.distributed.kv_transfer.kv_connector.v1.base")}


def test_the_declared_packages_are_the_imported_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    required, optional = (
        {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
        for requirements in (project["dependencies"], [r for extra in extras for r in extra])
    )
    modules = {name.partition(".")[0] for nodes in SOURCES.values() for name in imports(nodes)}
    modules -= {"strata_vllm", *sys.stdlib_module_names}

    assert {DISTRIBUTIONS.get(m, m.replace("_", "-")) for m in modules} == required | optional


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def own_attributes():
    """The fields of Strata's own classes."""
    for node in (node for nodes in SOURCES.values() for node in nodes):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from (item.target.id for item in node.body if isinstance(item, ast.AnnAssign))


def internals(nodes, own):
    """Private names, attributes that are assigned to, and methods that are patched or sought."""
    for node in nodes:
        if isinstance(node, ast.Attribute) and not is_on_self(node):
            is_foreign_write = isinstance(node.ctx, ast.Store) and node.attr not in own
            if is_foreign_write or re.match("_[^_]", node.attr):
                yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in BY_NAME:
            yield from (arg.value for arg in node.args if isinstance(arg, ast.Constant))
    for name in imports(nodes):
        if name.startswith("vllm.") and "._" in name:
            yield name.rpartition(".")[2]


def test_every_internal_of_vllm_has_a_contract_test():
    own = set(own_attributes())
    used = {
        name
        for path, nodes in SOURCES.items()
        if COMPAT in path.parents or path.name == "connector.py"
        for name in internals(nodes, own)
    }
    contract = ast.walk(ast.parse(Path(__file__).with_name("test_contract.py").read_text()))
    tested = {getattr(node, "attr", None) or getattr(node, "value", None) for node in contract}

    assert {"_handle_failed_recving", "collective_rpc", "kv_load_failure_policy"} <= used
    assert used <= tested, f"add a test of {sorted(used - tested)} to test_contract.py"
