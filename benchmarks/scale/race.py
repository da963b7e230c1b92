"""Decides what runs: the sweep of the peers' settings, and the race against their best."""

import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.scale import systems
from benchmarks.scale.results import Part, load_parts, write_report
from benchmarks.scale.run import conditions, run
from benchmarks.scale.workloads import Unique, Workload

# Workloads by name that share a server.
Group = Mapping[str, Workload]
# A change that gains less than this is taken for noise, and is not combined with others.
_LEAST_GAIN = 1.03


def by_server(workloads: Mapping[str, Workload]) -> list[Group]:
    groups: dict[object, dict[str, Workload]] = {}
    for name, workload in workloads.items():
        groups.setdefault(workload.server_key(), {})[name] = workload
    return list(groups.values())


def default_systems(group: Group) -> list[str]:
    """Plain vLLM runs only where there is nothing to reuse. Most other loads would swamp it."""
    is_unique = any(isinstance(workload, Unique) for workload in group.values())
    return [name for name in systems.NAMES if name != "vllm" or is_unique]


@dataclass
class Race:
    out: Path
    scratch: Path
    peers: Path
    fill_speed: float
    server_args: Sequence[str]
    failures: list[str] = field(default_factory=list)

    def sweep(self, group: Group, peer: str, seed: int) -> None:
        """Tries each change alone, and then together those that helped. It resumes if stopped."""
        changes = systems.changes_to_try(peer, next(iter(group.values())).host)
        for label in [peer, *(systems.combine(peer, [f"{peer}:{c}"]) for c in changes)]:
            self._try(group, label, seed)
        for workload in group.values():
            tried = self._tried(workload, peer)
            base_s = next((part.ttft_s for part in tried if part.system == peer), float("inf"))
            helped = [part.system for part in tried if part.ttft_s * _LEAST_GAIN < base_s]
            self._try(group, systems.combine(peer, helped), seed)

    def race(self, group: Group, labels: Sequence[str], seeds: range) -> None:
        """A peer's bare name stands for its best settings on each workload that has been swept."""
        labels = list(dict.fromkeys(best for label in labels for best in self._best(group, label)))
        for seed in seeds:
            # Rotated, so that no system always meets the real drive in the same state.
            turn = seed % len(labels)
            for label in labels[turn:] + labels[:turn]:
                self._run(group, label, seed, "parts")

    def report(self) -> None:
        for name, folder in ("sweep", "sweep"), ("scale", "parts"):
            if parts := load_parts(self.out / folder):
                write_report(name, parts, self.out)

    def _best(self, group: Group, label: str) -> Iterator[str]:
        for workload in group.values():
            tried = self._tried(workload, label)
            yield tried[0].system if tried else label

    def _tried(self, workload: Workload, peer: str) -> list[Part]:
        """The sweep's runs, best first."""
        wanted = conditions(workload), peer
        parts = load_parts(self.out / "sweep")
        own = (part for part in parts if (part.conditions, systems.name_of(part.system)) == wanted)
        return sorted(own, key=lambda part: part.ttft_s)

    def _try(self, group: Group, label: str, seed: int) -> None:
        tried = (self._tried(workload, systems.name_of(label)) for workload in group.values())
        if not all(label in (p.system for p in parts if not p.disturbed) for parts in tried):
            self._run(group, label, seed, "sweep")

    def _run(self, group: Group, label: str, seed: int, folder: str) -> None:
        began = time.monotonic()
        system = systems.scaled_system(label, next(iter(group.values())).host, self.peers)
        try:
            for part in run(group, system, seed, self.scratch, self.fill_speed, self.server_args):
                part.save(self.out / folder)
                done = f"{part.workload}, {label}, seed {seed}"
                took_s, began = time.monotonic() - began, time.monotonic()
                print(f"{done}: mean TTFT {part.ttft_s:.3f} s ({took_s:.0f} s)", file=sys.stderr)
        except Exception:  # The other runs are still worth having.
            traceback.print_exc()
            self.failures.append(f"{label} with seed {seed} in {' or '.join(group)}")
