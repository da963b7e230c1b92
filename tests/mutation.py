"""Changes one operator or statement at a time, and prints the changes that no test notices.

python -m tests.mutation strata_vllm/cache --tests tests/cache [--only EARLIER_OUTPUT]

The tests run once, to see which lines each one covers. Each mutant then runs in a fork of that
process, against the tests that cover its line, quickest first.
"""

import argparse
import ast
import copy
import gc
import os
import signal
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

import pytest
from _pytest.runner import runtestprotocol
from hypothesis import Phase, settings

OPERATORS = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.FloorDiv,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
}
FUNCTIONS = {"min": "max", "max": "min", "any": "all", "all": "any", "reversed": "iter"}


def changed(node, **fields):
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def replacements(node):
    match node:
        case ast.Compare():
            for at, operator in enumerate(node.ops):
                swapped = OPERATORS[type(operator)]()
                yield changed(node, ops=[*node.ops[:at], swapped, *node.ops[at + 1 :]])
        case ast.BinOp() if type(node.op) in OPERATORS:
            yield changed(node, op=OPERATORS[type(node.op)]())
        case ast.BoolOp():
            for dropped in node.values:
                rest = [value for value in node.values if value is not dropped]
                yield changed(node, values=rest) if rest[1:] else rest[0]
        case ast.IfExp():
            yield from (node.body, node.orelse)
        case ast.If() if not isinstance(node.test, ast.BoolOp):
            yield changed(node, test=ast.BoolOp(ast.Or(), [node.test, ast.Constant(True)]))
        case ast.Constant(value=bool()):
            yield ast.Constant(not node.value)
        case ast.Name() if node.id in FUNCTIONS:
            yield changed(node, id=FUNCTIONS[node.id])
        case ast.Expr(value=ast.Call()) | ast.AugAssign() | ast.Delete() | ast.Continue():
            yield ast.Pass()
        case ast.Return(value=None) | ast.Break():
            yield ast.Pass()
        case ast.Assign(targets=[ast.Attribute() | ast.Subscript()]):
            yield ast.Pass()


class Mutant(NamedTuple):
    path: Path
    module: ast.Module
    function: ast.FunctionDef
    node: ast.AST
    replacement: ast.AST

    def __str__(self):
        """Has no line number, so that `--only` still finds it after an edit."""
        old, new = (ast.unparse(n).partition("\n")[0] for n in (self.node, self.replacement))
        return f"{self.path} {self.function.name}: {old}  ->  {new}"

    def apply(self, functions):
        class Replace(ast.NodeTransformer):
            def visit(_, node):
                return self.replacement if node is self.node else _.generic_visit(node)

        ast.copy_location(self.replacement, self.node)
        module = ast.fix_missing_locations(Replace().visit(self.module))
        line = min(node.lineno for node in (self.function, *self.function.decorator_list))
        place = str(self.path.resolve()), line, self.function.name
        codes = [compile(module, place[0], "exec")]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            if place_of(code) == place:
                functions[place].__code__ = code


def place_of(code):
    return code.co_filename, code.co_firstlineno, code.co_name


def mutants(path):
    module = ast.parse(path.read_text())
    members = [m for top in module.body if isinstance(top, ast.ClassDef) for m in top.body]
    for function in (f for f in module.body + members if isinstance(f, ast.FunctionDef)):
        for node in (node for statement in function.body for node in ast.walk(statement)):
            for replacement in replacements(node):
                yield Mutant(path, module, function, node, replacement)


class MutationRun:
    """A pytest plugin that takes over the running of the tests."""

    def __init__(self, mutants):
        self._mutants = mutants
        self._files = {str(mutant.path.resolve()) for mutant in mutants}
        self._tests_by_line, self._seconds = defaultdict(set), {}

    def pytest_collection(self):
        settings.register_profile("quick", settings.default, phases=[Phase.generate])
        settings.load_profile("quick")

    def pytest_runtestloop(self, session):
        for test in session.items:
            self._measure(test)
        gc.collect()
        functions = {place_of(f.__code__): f for f in gc.get_objects() if type(f) is FunctionType}
        gc.freeze()
        kills, survivors = Counter(), 0
        for mutant in self._mutants:
            covering = self._tests_by_line[str(mutant.path.resolve()), mutant.node.lineno]
            tests = sorted(
                covering, key=lambda t: self._seconds[t] / (1 + kills[mutant.function, t])
            )
            if killer := self._first_failure(mutant, tests, functions):
                kills[mutant.function, killer] += 1
            else:
                survivors += 1
                print(f"{mutant}  # line {mutant.node.lineno}, {len(tests)} tests", flush=True)
        print(f"{survivors} of {len(self._mutants)} mutants survive")
        return True

    def _measure(self, test):
        def trace(frame, event, argument):
            if frame.f_code.co_filename in self._files:
                self._tests_by_line[frame.f_code.co_filename, frame.f_lineno].add(test)
                return trace
            return None

        began = time.process_time()
        sys.settrace(trace)
        assert passes(test), f"{test.nodeid} fails with no mutant"
        sys.settrace(None)
        self._seconds[test] = time.process_time() - began

    def _first_failure(self, mutant, tests, functions):
        started, report = os.pipe()
        if not (child := os.fork()):
            try:
                mutant.apply(functions)
                for test in tests:
                    os.write(report, b".")
                    signal.setitimer(signal.ITIMER_PROF, 1 + 2 * self._seconds[test])
                    assert passes(test)
                os._exit(0)
            finally:
                os._exit(1)
        os.close(report)
        with open(started, "rb") as dots:
            count = len(dots.read())
        return tests[count - 1] if os.waitpid(child, 0)[1] and tests else None


def passes(test):
    # With the session as the next item, its fixtures stay for the next test.
    reports = runtestprotocol(test, log=False, nextitem=test.session)
    return not any(report.failed for report in reports)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", type=Path, help="files or folders")
    parser.add_argument("--tests", nargs="+", required=True)
    parser.add_argument(
        "--only", type=Path, help="the output of an earlier run, to try its survivors"
    )
    options = parser.parse_args()
    files = [f for source in options.sources for f in sorted(source.rglob("*.py")) or [source]]
    chosen = [mutant for file in files for mutant in mutants(file)]
    if options.only:
        survivors = {line.partition("  # ")[0] for line in options.only.read_text().splitlines()}
        chosen = [mutant for mutant in chosen if str(mutant) in survivors]
    flags = ["-qs", "--tb=no", "--assert=plain", "--timeout=0"]
    sys.exit(pytest.main([*flags, *options.tests], [MutationRun(chosen)]))


if __name__ == "__main__":
    main()
