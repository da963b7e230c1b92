"""Binds the TCPStores of data-parallel engines to their host address, normally loopback."""

import socket
from typing import Any

from torch.distributed import TCPStore
from vllm.distributed import utils


def install() -> None:
    utils.TCPStore = _bound_store


def _bound_store(host_name: str, port: int, **options: Any) -> TCPStore:
    # Unless it is handed a socket, torch listens on every interface, whatever the host name.
    if options.get("is_master") and "master_listen_fd" not in options:
        family = socket.AF_INET6 if ":" in host_name else socket.AF_INET
        listener = socket.create_server((host_name, port), family=family)
        port = listener.getsockname()[1]
        options["master_listen_fd"] = listener.detach()
    return TCPStore(host_name, port, **options)
