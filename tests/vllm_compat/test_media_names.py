"""Which names of media count as made from content, and what the others become."""

import uuid
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from vllm.config.multimodal import MultiModalConfig
from vllm.multimodal import inputs
from vllm.multimodal.parse import ImageProcessorItems, MultiModalDataItems, VideoProcessorItems
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

from strata_vllm.vllm_compat.media import MediaNames, mark_hashed_ids

BLOCK, OFFSET = 16, 48


def arrive(name, value=0, adapter="", lookahead=0, encoder=None, data=None, **item):
    """The request's block hashes, its item's name, and how many of the hashes last."""
    init_none_hash(sha256)
    data = data or {"values": [torch.full((2, 3), value, dtype=torch.bfloat16)], "grid": 2}
    field = inputs.MultiModalBatchedField()
    fields = {key: inputs.MultiModalFieldElem(part, field) for key, part in data.items()}
    feature = inputs.MultiModalFeatureSpec(
        data=inputs.MultiModalKwargsItem(fields),
        identifier=adapter + name,
        mm_position=inputs.PlaceholderRange(OFFSET, 20),
        mm_hash=name,
        **{"modality": "image"} | item,
    )
    hasher = get_request_block_hasher(BLOCK, sha256, lookahead)
    request = Request(
        "1", [7] * 100, SamplingParams(), None, mm_features=[feature], block_hasher=hasher
    )
    config = SimpleNamespace(
        model_config=SimpleNamespace(get_multimodal_config=MultiModalConfig),
        ec_transfer_config=encoder,
        num_hash_lookahead_tokens=lookahead,
    )
    names = MediaNames(config, BLOCK)
    names.rename(request)
    return request.block_hashes, feature.identifier, names.lasting_hashes(request)


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("modality", ["image", "audio", "video"])
def test_the_content_counts_and_the_id_does_not(modality, lookahead):
    options = {"modality": modality, "lookahead": lookahead}
    hashes, name, lasting = arrive("uuid:a", 1, **options)
    other, *_ = arrive("uuid:a", 2, **options)

    assert lasting is None
    assert arrive("uuid:b", 1, **options) == (hashes, name, None)
    assert len(set(hashes) & set(other)) == (OFFSET - lookahead) // BLOCK


def test_adapters_of_the_encoder_stay_apart():
    assert arrive("uuid:a", adapter="x:")[0] != arrive("uuid:a", adapter="y:")[0]


@pytest.mark.parametrize(("name", "modality"), [("content:1f", "image"), ("1f", "prompt_embeds")])
def test_a_hash_of_the_content_stays_as_stored_files_have_it(name, modality):
    assert arrive(name, modality=modality)[1:] == (name, None)


def test_the_rust_frontend_s_names_are_not_trusted(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    assert arrive("content:1f", 1)[0] != arrive("content:1f", 2)[0]


@pytest.mark.parametrize(
    ("name", "kept", "options"),
    [
        ("uuid:a", "uuid:a", {"data": {"address": 1}}),
        ("tensors:1f", "tensors:1f", {"is_metadata_only": True, "skip_mm_cache": True}),
        ("uuid:a", "uuid:a", {"encoder": "elsewhere"}),
        ("from-id:content:1f", "content:1f", {"encoder": "elsewhere"}),
    ],
)
def test_nothing_lasts_from_an_item_that_keeps_its_id(name, kept, options):
    assert arrive(name, **options)[1:] == (kept, OFFSET // BLOCK)


def test_the_frontend_marks_each_hash_of_an_id():
    mark_hashed_ids()
    plain, tagged = Image.new("RGB", (4, 4)), Image.new("RGB", (4, 4))
    tagged.getexif()[Image.ExifTags.Base.ImageID] = uuid.uuid4()
    images = ImageProcessorItems([plain, tagged, plain])
    videos = VideoProcessorItems([np.zeros((2, 4, 4, 3), np.uint8)] * 2)
    uuids = {"image": [None, None, "a"], "video": ["b", None]}
    items = MultiModalDataItems({"image": images, "video": videos})

    names = ProcessorInputs([], items, uuids, {"size": 4}).get_mm_hashes("model", "sha256")

    assert {kind: [name.startswith("content:") for name in names[kind]] for kind in names} == {
        "image": [True, False, False],
        "video": [False, True],
    }
