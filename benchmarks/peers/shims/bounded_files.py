"""A size limit for the offloader's file tier, which never deletes anything by itself."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vllm.v1.kv_offload.tiering.fs.manager import FileSystemTierManager


class BoundedFiles(FileSystemTierManager):
    """LRU over every request's whole prefix, whichever tier served it, tails leaving first.

    The books are kept on a thread of their own, so the scheduler does not wait for them.
    """

    def __init__(self, *args: Any, root_dir: str, capacity_bytes: int, **kwargs: Any) -> None:
        super().__init__(*args, root_dir=root_dir, **kwargs)
        self._capacity_files = capacity_bytes // self.block_size_bytes
        found = sorted(Path(root_dir).rglob("*.bin"), key=lambda file: file.stat().st_mtime)
        self._files = OrderedDict.fromkeys(map(str, found))
        self._books = ThreadPoolExecutor(1)

    def submit_store(self, job_metadata: Any) -> None:
        super().submit_store(job_metadata)
        self._books.submit(self._use, list(job_metadata.keys), stored=True)

    def on_request_finished(self, req_context: Any) -> None:
        super().on_request_finished(req_context)
        self._books.submit(self._use, req_context.get_prefix_keys(None), stored=False)

    def _use(self, keys: Sequence[Any], stored: bool) -> None:
        for file in map(self.file_mapper.get_file_name, reversed(keys)):
            if stored or file in self._files:
                self._files[file] = None
                self._files.move_to_end(file)
        while len(self._files) > self._capacity_files:
            Path(self._files.popitem(last=False)[0]).unlink(missing_ok=True)
