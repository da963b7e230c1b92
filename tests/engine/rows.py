"""The steps that the rows of docs/compatibility.md share."""

import uuid
from dataclasses import dataclass, field
from functools import partialmethod
from pathlib import Path
from typing import NamedTuple

import pytest

from harness import Completion, Server, agree, models
from harness.strata import count, settle, strata
from strata_vllm.config import MIB
from strata_vllm.storage.extent import FileId, read_header

# A short convolution forgets within three tokens, so a longer tail would hide a wrong state.
PROMPT, STORED = models.prompt(643), 640
MISS = {}
BUDGET = {"dram_size": 64 * MIB, "disk_size": 128 * MIB}


class BriefServer(Server):
    """Decode steps are most of a test's time, and four tokens are enough to complete a block."""

    complete = partialmethod(Server.complete, max_tokens=4)
    chat = partialmethod(Server.chat, max_tokens=4)


@dataclass
class Row:
    """A model and its arguments. All its servers share one disk folder."""

    model: Path | str
    disk: Path
    args: tuple = ()
    env: dict = field(default_factory=dict)

    def serve(self, *args, **settings):
        config = strata(**{"dram_size": "256MiB", "disk_path": self.disk} | settings)
        return BriefServer(self.model, config, [*self.args, *args], self.env)

    def serve_without_connector(self):
        return BriefServer(self.model, None, self.args, self.env)

    def files(self):
        """The header of each file, by its path."""
        headers = {}
        for path in sorted(self.disk.glob("*/*.strata")):
            with path.open("rb") as file:
                headers[path] = read_header(file.fileno(), FileId.parse(path.name))[0]
        return headers


class Case(NamedTuple):
    """A prompt, its answer when nothing is cached, and how many of its tokens are stored."""

    prompt: list[int]
    answer: Completion
    stored: int


def ask(server, prompt, **request):
    """The answer with the GPU's cache empty, and the tokens that each tier supplied."""
    settle(server)
    server.reset_gpu_cache()
    before = _counts(server)
    is_chat = prompt and isinstance(prompt[0], dict)
    answer = (server.chat if is_chat else server.complete)(prompt, **request)
    hits = {name: n - before[name] for name, n in _counts(server).items() if n > before[name]}
    # A failed load is counted as a hit, and its recompute gives the right answer too.
    assert "errors" not in hits
    return answer, hits


def empty_gpu_unnoticed(server):
    """A reset has Strata check the weights at the next request. This is that request."""
    recompute(server, PROMPT[:3], max_tokens=1)


def compute(server, prompt, **request):
    """The answer to a prompt that must not hit."""
    answer, hits = ask(server, prompt, **request)
    assert (hits, answer.cached_tokens) == (MISS, 0)
    return answer


def recompute(server, prompt, **request):
    """The answer to a prompt, neither restored nor stored."""
    aside = {"cache_salt": uuid.uuid4().hex, "kv_transfer_params": {"max_offload_tokens": 0}}
    return compute(server, prompt, **aside | request)


def store(server, prompt=PROMPT, stored=STORED, **request):
    return Case(prompt, compute(server, prompt, **request), stored)


def store_a_turn(server, stored=STORED, **request):
    """Stores a turn whose answer completes a block, and returns the next turn."""
    question = models.prompt(stored - 2, seed=1)
    turn = question + compute(server, question, **request).tokens
    return Case(turn, recompute(server, turn, **request), stored)


def assert_restores(server, tier, *cases, tolerance=1e-3, **request):
    for case in cases:
        answer, hits = ask(server, case.prompt, **request)
        assert hits == {tier: case.stored}, (hits, answer)
        assert agree(answer, case.answer, tolerance), (answer, case.answer)


def assert_restores_from_both_tiers(row, *steps, tolerance=1e-3):
    """Each step stores something and returns its case. The disk is read after a restart."""
    with row.serve() as server:
        cases = [step(server) for step in steps]
        assert_restores(server, "dram", *cases, tolerance=tolerance)
    with row.serve() as server:
        assert_restores(server, "disk", *cases, tolerance=tolerance)
    return cases


def assert_same_without_connector(row, *cases, tolerance=1e-3, **request):
    with row.serve_without_connector() as server:
        for case in cases:
            server.reset_gpu_cache()
            assert agree(server.complete(case.prompt, **request), case.answer, tolerance)


def assert_keeps_to_the_budget(server, engines=1):
    assert count(server, "capacity_bytes", tier="dram") == pytest.approx(64 * MIB, abs=MIB)
    # Engines share the files, so each may fill the whole folder.
    assert count(server, "capacity_bytes", tier="disk") / engines == pytest.approx(
        128 * MIB, abs=MIB
    )


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def _counts(server):
    metrics = server.metrics()
    hits = {t: metrics[f"vllm:strata_hit_tokens_total{{tier={t}}}"] for t in ("dram", "disk")}
    return hits | {"errors": metrics["vllm:strata_errors_total"]}
