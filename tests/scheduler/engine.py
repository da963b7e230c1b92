"""A fake engine around a real planner. A test chooses when steps run and how jobs end.

A prompt is a string with one letter for each block hash, and one more token. Blocks are shown by
their letters, in capitals for every cache group but the first. The fake workers move those
contents between the tiers, and check that a load gives each block its own.
"""

import hashlib
from collections import Counter

from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.config import MIB, Settings
from strata_vllm.protocol import (
    Direction,
    FileAdded,
    GroupSizes,
    Handshake,
    JobResult,
    Load,
    Prefetch,
    Report,
    Save,
    StepTime,
    TransferTime,
    Write,
)
from strata_vllm.scheduler.planner import Planner
from strata_vllm.scheduler.request import LOADING, Offer, Request

BLOCK = 128  # tokens


def hashes(text):
    return [hashlib.sha256(text[: end + 1].encode()).digest() for end in range(len(text))]


def spell(contents):
    return "".join(text[-1].upper() if group else text[-1] for group, text in contents)


def sliding_window(blocks):
    window = CacheGroup(1, BLOCK, skipped_tokens=lambda tokens: max(0, tokens - blocks * BLOCK))
    return [CacheGroup(0, BLOCK), window]


def recurrent(blocks=1):
    """A state every so many blocks of full attention."""
    state = CacheGroup(1, blocks * BLOCK, blocks, lambda tokens: max(0, tokens - 1), recurrent=True)
    return [CacheGroup(0, BLOCK), state]


class Gpu:
    def __init__(self, blocks):
        self.free_blocks = blocks
        # Each block's request, cache group and position. Block 0 is vLLM's null block.
        self.places = [None]
        self.missing, self.cached, self.isolated = set(), set(), set()
        self.pins, self.emptied = Counter(), False

    def blocks(self, request_id, group, first, stop):
        places = [(request_id, group, position) for position in range(first, stop)]
        self.places += [place for place in places if place not in self.places]
        return [0 if place in self.missing else self.places.index(place) for place in places]

    def cache(self, text, group=0):
        self.cached |= {(group, block_hash) for block_hash in hashes(text)}

    def is_cached(self, group, block_hash):
        return (group, block_hash) in self.cached

    def num_free_blocks(self):
        return self.free_blocks

    def pin(self, blocks):
        self.pins += Counter(blocks)

    def unpin(self, blocks):
        assert Counter(blocks) <= self.pins
        self.pins -= Counter(blocks)

    def evict_all(self):
        self.emptied = True

    def isolate(self, request_id):
        self.isolated.add(request_id)


class Engine:
    """Sizes are in blocks. Placement is plain LRU unless a setting names another."""

    def __init__(
        self, groups=None, dram=256, disk=1024, ranks=1, block_bytes=MIB, files_of=None, **options
    ):
        settings = {key: options.pop(key) for key in Settings.__struct_fields__ if key in options}
        policy = options.pop("policy", None if "placement" in settings else LruPolicy)
        self.groups = groups or [CacheGroup(0, BLOCK)]
        alignment = max(group.block_tokens for group in self.groups)
        defaults = {"alignment_tokens": alignment, "gpu_blocks": 1000, "step_tokens": 64 * BLOCK}
        self.config = EngineConfig(self.groups, **defaults | options)
        self.gpu = Gpu(self.config.gpu_blocks)
        self.now, self.ranks, self.block_bytes = 1000.0, ranks, block_bytes
        self.texts, self.slots = {}, {}
        self.files = dict(files_of.files) if files_of else {}
        self.file_events = list(files_of.file_events) if files_of else []
        # Every plan so far, the jobs that have not ended, and the letters that each save took.
        self.plans, self.running, self.saved = [], [], []
        sizes = {group.id: GroupSizes(block_bytes, block_bytes, 0, 4) for group in self.groups}
        self.handshakes = [
            Handshake(
                rank, rank, dram, block_bytes, disk * block_bytes * ranks, sizes, self.file_events
            )
            for rank in range(ranks)
        ]
        self.planner = Planner(
            Settings(**settings), self.config, self.gpu, self.handshakes, lambda: self.now, policy
        )
        self.counts = self.planner.counts

    # Requests

    def add(self, text, extra_tokens=1, paused=False, **fields):
        tokens = len(text) * BLOCK + extra_tokens
        request = Request(hashes(text), tokens, id=f"{text}-{len(self.texts)}", **fields)
        self.texts[request.id] = text
        self.planner.on_new_request(request, paused)
        return request

    def tokens(self, request):
        return max(request.prompt_tokens, len(request.hashes) * BLOCK)

    def ask(self, request, local=0, fork=0):
        return self.planner.lookup(request, local * BLOCK, self.tokens(request), fork * BLOCK)

    def admit(self, request, local=0, fork=0):
        """Takes the whole offer, or leaves the request waiting. Returns the answer."""
        answer = self.ask(request, local, fork)
        if isinstance(answer, Offer):
            tokens = self.tokens(request)
            self.planner.update_state_after_alloc(request, answer, tokens, answer.tokens)
        else:
            self.planner.on_not_admitted(request, answer)
        return answer

    def start(self, text, local=0, **fields):
        request = self.add(text, **fields)
        assert isinstance(self.admit(request, local), Offer)
        return request

    def run(self, request):
        """Schedules it after its background load."""
        self.planner.on_run(request, self.tokens(request))

    def compute(self, request, blocks=None):
        tokens = self.tokens(request) if blocks is None else blocks * BLOCK
        self.planner.on_scheduled(request, tokens)

    def decode(self, request, text):
        self.texts[request.id] += text
        request.hashes[:] = hashes(self.texts[request.id])
        self.compute(request)

    def finish(self, request):
        self.planner.request_finished(request, request.computed_tokens)

    def serve(self, text, local=0, **fields):
        """A request's whole life. Returns the blocks that hit."""
        request = self.add(text, **fields)
        while not isinstance(offer := self.admit(request, local), Offer):
            self.settle()
        self.settle()
        if request.state is LOADING:
            self.run(request)
        self.compute(request)
        self.finish(request)
        self.settle()
        return offer.tokens // BLOCK

    def hit(self, text, **fields):
        """The blocks that a request would be offered now."""
        offer = self.ask(request := self.add(text, **fields))
        self.finish(request)
        return offer.tokens // BLOCK

    def with_dram(self, *texts):
        for text in texts:
            self.serve(text)
        self.plans, self.saved = [], []
        self.counts.clear()
        return self

    def with_files(self, *texts):
        """Leaves these prompts, and all earlier ones, only on disk."""
        self.with_dram(*texts).planner.clear_dram()
        return self

    # Steps and workers

    def step(self, after_s=0.0):
        self.now += after_s
        self.plans.append(plan := self.planner.build_plan())
        self.running += plan.jobs
        for job in plan.jobs:
            if isinstance(job, Save):
                self.saved.append(self.letters(job.copy.blocks))
            elif isinstance(job, Write) and job.from_gpu:
                self.saved.append(self.letters(job.sources))
        return plan

    def end(self, *jobs, failed=False):
        for job in jobs:
            self.running.remove(job)
            events = [] if failed else self._move(job)
            self.file_events += events
            self.report(results=[JobResult(job.id, failed)] * self.ranks, file_events=events)

    def settle(self):
        while self.step() and self.running:
            self.end(*self.running)

    def report(self, **parts):
        self.planner.update_from_output(Report(**parts))

    def measure(self, link=None, disk=None, prefill=None):
        """Reports rates, in blocks a second."""
        rates = {Direction.DRAM_READ: link, Direction.DISK_READ: disk}
        self.report(
            transfers=[TransferTime(to, n * self.block_bytes, 1) for to, n in rates.items() if n],
            steps=[StepTime(8 * BLOCK, 8 / prefill)] if prefill else [],
        )

    def letters(self, blocks):
        return spell(map(self._content, blocks))

    def sources(self, load):
        """The letters that it takes from DRAM, and from the disk."""
        copied = [block for copy in load.copies for block in copy.blocks]
        return self.letters(copied), self.letters(b for read in load.reads for b in read.targets)

    def prefetches(self, plan):
        return [spell(self._read(job.read)) for job in plan.jobs if isinstance(job, Prefetch)]

    def _content(self, block):
        request_id, group, position = self.gpu.places[block]
        return group, self.texts[request_id][: (position + 1) * self.groups[group].hashes_per_block]

    def _read(self, read):
        assert len(self.files[read.name]) == read.extent_blocks
        return self.files[read.name][read.first : read.first + len(read.targets)]

    def _move(self, job):
        match job:
            case Load():
                for copy in job.copies:
                    assert copy.blocks
                    assert [*map(self.slots.get, copy.slots)] == [*map(self._content, copy.blocks)]
                for read in job.reads:
                    assert self._read(read) == [*map(self._content, read.targets)]
            case Prefetch(read=read):
                self.slots.update(zip(read.targets, self._read(read), strict=True))
            case Save(copy=copy):
                self.slots.update(zip(copy.slots, map(self._content, copy.blocks), strict=True))
            case Write():
                source = self._content if job.from_gpu else self.slots.get
                self.files[job.name] = [*map(source, job.sources)]
                rest = job.group, job.start, len(job.keys[0]), b"".join(job.keys), job.used_at
                return [FileAdded(job.name, shard, 0, *rest) for shard in range(self.ranks)]
        return []
