"""A `CacheManager` with just enough of a scheduler and a worker around it."""

from itertools import count

from strata_vllm.cache.engine import CacheGroup, EngineConfig, HashedRequest
from strata_vllm.cache.extent import DISK, DRAM, Tier, Usage
from strata_vllm.cache.manager import CacheManager, FileWrite
from strata_vllm.cache.policies.lru import LruPolicy
from strata_vllm.protocol import DriveStatus, FileAdded, FileDeleted, extent_name, new_counts

BLOCK = 256
# A block's bytes in DRAM, and in a file.
SLOT, FILE_BLOCK = 10, 12
_NUMBERS = count()


def fresh(blocks, after=()):
    """A prompt, as its block hashes."""
    return [*after, *(b"%08d" % next(_NUMBERS) for _ in range(blocks))]


class Cache:
    """Sizes are in blocks. With a `window`, group 1 keeps that many blocks beside group 0."""

    def __init__(
        self,
        dram=0,
        disk=0,
        policy=LruPolicy,
        *,
        extent=1,
        window=0,
        shards=1,
        header_bytes=0,
        step=1,
        gpu_blocks=1000,
    ):
        sizes = {
            "slot_bytes": SLOT,
            "disk_block_bytes": FILE_BLOCK,
            "disk_extent_bytes": header_bytes,
            "extent_blocks": extent,
        }
        self.groups = [CacheGroup(0, BLOCK, **sizes)]
        if window:
            self.groups.append(
                CacheGroup(1, BLOCK, 1, lambda n: max(0, n - window * BLOCK), **sizes)
            )
        engine = EngineConfig(self.groups, BLOCK, gpu_blocks, step * BLOCK)
        self.usage, self.counts = Usage((dram * SLOT, disk * FILE_BLOCK)), new_counts()
        self.manager = CacheManager(engine, policy, self.usage, shards, self.counts)
        self.index, self.policy = self.manager.index, self.manager.policy
        self.shards, self.now = shards, 1000.0

    # The scheduler's part

    def arrive(self, prompt, borrowed=False):
        self.now += 1
        request = HashedRequest(prompt, len(prompt) * BLOCK + 1, b"", self.now, borrowed)
        self.manager.on_new_request(request, [span.extent for span in self.match(prompt).spans])
        return request

    def admit(self, prompt, borrowed=False):
        self.manager.on_admitted(request := self.arrive(prompt, borrowed))
        return request

    def reserve(self, request, first=0, stop=None, group=0):
        return self.manager.reserve(request, self.groups[group], first, stop or len(request.hashes))

    def save(self, request, writes=True):
        """Stores what is missing of the prompt and of its last window, an extent a step."""
        blocks = len(request.hashes)
        for group in self.groups:
            first = group.first_needed(blocks * BLOCK)
            for span in list(self.index.spans(request, group, first, blocks)):
                first = span.stop
            for start in range(first, blocks, group.extent_blocks):
                stop = min(start + group.extent_blocks, blocks)
                if self.index.find(request, group, start):
                    continue
                if reservation := self.reserve(request, start, stop, group.id):
                    self.finish(reservation)
                if writes:
                    self.write_all()

    def serve(self, prompt, writes=True, borrowed=False):
        """Admits the prompt and saves it, and returns it."""
        self.save(self.admit(prompt, borrowed), writes)
        if writes:
            self.write_all()
        return prompt

    # The workers' part

    def finish(self, reservation, ok=True):
        if ok and isinstance(reservation, FileWrite):
            extent = reservation.extent
            for shard in range(self.shards):
                self._report(extent.group.id, extent.start, extent.keys, extent.used_at, shard, 0)
        self.manager.complete(reservation, ok)

    def write_all(self):
        """Returns the keys written, in order."""
        keys = []
        while writes := list(self.manager.reserve_writes()):
            for write in writes:
                self.finish(write)
                keys += write.extent.keys
        return keys

    def find_file(self, prompt, first=0, *, group=0, used_at=None, shard=0, drive=0):
        """Reports a replica's file of the prompt's blocks from `first`, and returns its name."""
        used_at = self.now if used_at is None else used_at
        return self._report(group, first, prompt[first:], used_at, shard, drive)

    def lose_file(self, name, shard=0, drive=0):
        self.manager.on_file_event(FileDeleted(name, shard, drive), self.now)

    def set_online(self, online, shard=0, drive=0):
        self.manager.on_file_event(DriveStatus(shard, drive, online), self.now)

    def _report(self, group, first, keys, used_at, shard, drive):
        name = extent_name(group, first, len(keys), keys[-1])
        event = FileAdded(name, shard, drive, group, first, len(keys[0]), b"".join(keys), used_at)
        self.manager.on_file_event(event, self.now)
        return name

    # What a test looks at

    def match(self, prompt, ready_only=False):
        tokens = len(prompt) * BLOCK
        return self.index.match(HashedRequest(prompt, tokens, b""), 0, tokens, ready_only)

    def extent(self, prompt, block=0, group=0):
        return self.index.get(self.groups[group], prompt[block])

    def tiers(self, *prompts, group=0):
        """A letter a block: in (M)emory, on (D)isk, in (B)oth, ~ on its way, or . for a miss."""

        def letter(prompt, block):
            if not (extent := self.extent(prompt, block, group)):
                return "."
            return "~MDB"[(block < extent.dram_stop) + 2 * extent.on_disk]

        return " ".join("".join(letter(p, block) for block in range(len(p))) for p in prompts)

    def used(self):
        """The blocks' worth of room that is taken in DRAM, and on disk."""
        return self.usage.used[DRAM] / SLOT, self.usage.used[DISK] / FILE_BLOCK

    def counted(self, metric):
        return {label: n for (name, label), n in self.counts.items() if name == metric and n}

    def deletes(self):
        return self.manager.take_file_changes()[0]

    def evictable(self):
        return [list(self.policy.order.victims(tier)) for tier in Tier]
