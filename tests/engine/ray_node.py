"""Runs a private Ray node with two devices, and writes its address to the file that is named."""

import signal
import sys
from pathlib import Path

import ray
from ray._private.node import Node

# Even with no dashboard and no usage reports, this process asks the clouds' metadata services.
Node.start_api_server = lambda *args, **kwargs: None

address_file = Path(sys.argv[1])
node = ray.init(
    address="local",
    num_cpus=4,
    num_gpus=2,
    include_dashboard=False,
    object_store_memory=100 << 20,
    _temp_dir=str(address_file.parent),
)
address_file.write_text(node.address_info["gcs_address"])
signal.pause()
