"""Which shards of which extents are on which drives, as the workers have reported."""

from strata_vllm.cache.extent import ABSENT, OFFLINE, READABLE, FileState
from strata_vllm.protocol import DriveStatus, FileAdded, FileDeleted


class FileTable:
    """Keeps one bit for each drive and shard, since replicas may each choose another drive."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._files: dict[str, int] = {}
        self._offline = 0

    @property
    def any_drive_offline(self) -> bool:
        return bool(self._offline)

    def state(self, name: str) -> FileState:
        files = self._files.get(name, 0)
        if self._has_every_shard(files & ~self._offline):
            return READABLE
        return OFFLINE if self._has_every_shard(files) else ABSENT

    def update(self, event: FileAdded | FileDeleted | DriveStatus) -> None:
        bit = 1 << event.drive * self._shards + event.shard
        if isinstance(event, DriveStatus):
            self._offline = self._offline & ~bit if event.online else self._offline | bit
        elif isinstance(event, FileAdded):
            self._files[event.name] = self._files.get(event.name, 0) | bit
        elif others := self._files.pop(event.name, 0) & ~bit:
            self._files[event.name] = others

    def forget(self, name: str) -> None:
        self._files.pop(name, None)

    def clear(self) -> None:
        self._files.clear()

    def assume_drives_online(self) -> None:
        self._offline = 0

    def _has_every_shard(self, files: int) -> bool:
        every_shard, present = (1 << self._shards) - 1, 0
        while files:
            present |= files & every_shard
            files >>= self._shards
        return present == every_shard
