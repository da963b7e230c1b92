"""The modelled host, and the smaller sizes and rates that stand for it."""

from dataclasses import dataclass, field

from benchmarks.scale import gpu
from benchmarks.scale.pacing import Work
from benchmarks.serving.model import Shape
from benchmarks.serving.systems import Budget
from strata_vllm.config import GIB

MAX_TOKENS = 131_072


@dataclass(frozen=True)
class Host:
    gpu_speed: float = field(default=1.0, metadata={"help": "as a multiple of an H100's"})
    gpu_gib: float = field(default=56.0, metadata={"help": "for KV on the GPU"})
    dram_gib: float = field(default=64.0, metadata={"help": "for the DRAM tier"})
    disk_gib: float = field(default=500.0, metadata={"help": "for the disk tier, or 0"})
    link_gb_s: float = field(default=50.0, metadata={"help": "between DRAM and the GPU, each way"})
    read_gb_s: float = field(default=7.0, metadata={"help": "from the drive"})
    write_gb_s: float = field(default=4.0, metadata={"help": "to the drive"})
    # Bytes and rates are both divided by this, so times stay as they are.
    scale: int = field(
        default=32, metadata={"help": "what bytes are divided by", "choices": (4, 8, 16, 32)}
    )

    def __str__(self) -> str:
        disk = f"{self.disk_gib:g} GiB of disk at {self.read_gb_s:g} GB/s"
        disk = f"{disk} (writes {self.write_gb_s:g})" if self.disk_gib else "no disk"
        return (
            f"{self.gpu_speed:g}x an H100 with {self.gpu_gib:g} GiB of KV, a link of "
            f"{self.link_gb_s:g} GB/s, {self.dram_gib:g} GiB of DRAM and {disk}, at 1:{self.scale}"
        )

    def budget(self) -> Budget:
        # One head, whose keys and values have two bytes each.
        head_size = gpu.TOKEN_BYTES // self.scale // gpu.LAYERS // 4
        shape = Shape(gpu.LAYERS, 1, 1, 32, 32, head_size=head_size, dtype="bfloat16")
        sizes = (
            int(gib * GIB / self.scale) for gib in (self.gpu_gib, self.dram_gib, self.disk_gib)
        )
        return Budget(shape, MAX_TOKENS, *sizes, model_threads=1)

    def rates(self, speed_up: float = 1) -> dict[Work, float]:
        gb_s = speed_up * 1e9 / self.scale
        return {
            Work.DISK_READ: self.read_gb_s * gb_s,
            Work.DISK_WRITE: self.write_gb_s * gb_s,
            Work.TO_GPU: self.link_gb_s * gb_s,
            Work.FROM_GPU: self.link_gb_s * gb_s,
            Work.PREFILL: self.gpu_speed * speed_up,
            Work.DECODE: self.gpu_speed * speed_up,
        }


def tokens_in(gib: float) -> int:
    return int(gib * GIB / gpu.TOKEN_BYTES)
