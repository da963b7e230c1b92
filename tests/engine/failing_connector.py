"""A neighbour under MultiConnector that promises KV and delivers none.

A request picks how with `kv_transfer_params={"failure": ...}`: "in_step" reports the blocks of
a synchronous load as invalid, and "hang" ends a background load only once its request is gone.
"""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1 import base

BLOCKS, BLOCK_TOKENS = 4, 64


@dataclass
class Orders(base.KVConnectorMetadata):
    invalid_blocks: set = field(default_factory=set)
    abandoned: set = field(default_factory=set)


def failure(request):
    return (request.kv_transfer_params or {}).get("failure")


class FailingConnector(base.KVConnectorBase_V1):
    requires_kv_delivery = False

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._orders = Orders()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return BLOCKS * BLOCK_TOKENS if failure(request) else 0, failure(request) == "hang"

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens and failure(request) == "hang":
            print("the load hangs")
        elif num_external_tokens:
            self._orders.invalid_blocks.update(blocks.get_block_ids()[0][:BLOCKS])

    def request_finished(self, request, block_ids):
        if failure(request) == "hang":
            self._orders.abandoned.add(request.request_id)
        return False, None

    def build_connector_meta(self, scheduler_output):
        orders, self._orders = self._orders, Orders()
        return orders

    def get_finished(self, finished_req_ids):
        return None, self._get_connector_metadata().abandoned

    def get_block_ids_with_load_errors(self):
        return self._get_connector_metadata().invalid_blocks

    def start_load_kv(self, *args, **kwargs):
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv
