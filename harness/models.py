"""Tiny models with seeded weights, saved as vLLM loads them. Nothing is downloaded.

Each function writes to `folder` and returns it. `seed` picks the weights, and other keywords
override the transformers config (`dtype="bfloat16"`, `num_hidden_layers=8`).
"""

import base64
import contextlib
import io
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

VOCAB_SIZE = 512
_SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<image>"]

_SHAPE: dict[str, Any] = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # With the usual 0.02, attention is nearly uniform and wrong KV barely moves the output.
    "initializer_range": 0.1,
    # A restored and a recomputed prefix then agree to 1e-4, so comparisons can be strict.
    "dtype": "float32",
}


def prompt(length: int, seed: int = 0) -> list[int]:
    """Random ordinary token ids. A longer prompt of the same seed extends a shorter one."""
    rng = random.Random(seed)
    return [rng.randrange(len(_SPECIAL_TOKENS), VOCAB_SIZE) for _ in range(length)]


def llama(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """Full attention in every layer."""
    return _save(folder, "llama", seed, overrides)


def gemma3(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """Layers with a window of 128 tokens alternate with full attention."""
    settings = {
        "sliding_window": 128,
        "layer_types": _layer_types(overrides, "sliding_attention"),
        "query_pre_attn_scalar": 64,
    }
    return _save(folder, "gemma3_text", seed, settings | overrides)


def gemma4(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """Like `gemma3`, with two more layers that read the KV of earlier ones and store none."""
    overrides = {"num_hidden_layers": 6} | overrides
    settings = {
        "sliding_window": 128,
        "layer_types": _layer_types(overrides, "sliding_attention"),
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 16,
    }
    return _save(folder, "gemma4_text", seed, settings | overrides)


def gpt_oss(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """Like `gemma3`, with attention sinks and experts."""
    settings = {
        "sliding_window": 128,
        "layer_types": _layer_types(overrides, "sliding_attention"),
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    }
    return _save(folder, "gpt_oss", seed, settings | overrides)


def lfm2(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """Short convolutions, whose state vLLM keeps as Mamba's, alternate with full attention."""
    shape = _SHAPE | overrides
    settings = {
        "layer_types": _layer_types(overrides, "conv"),
        "conv_dim": shape["hidden_size"],
        "block_dim": shape["hidden_size"],
        "head_dim": shape["hidden_size"] // shape["num_attention_heads"],  # vLLM assumes it.
        "block_auto_adjust_ff_dim": False,
        "tie_word_embeddings": True,
    }
    return _save(folder, "lfm2", seed, settings | overrides)


def qwen3_next(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """Gated delta-rule layers, which have two states each, alternate with full attention."""
    settings = {
        "layer_types": _layer_types(overrides, "linear_attention"),
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    }
    _save(folder, "qwen3_next", seed, settings | overrides)
    # As initialised, a state fades within a token or two, and a wrong one would go unnoticed.
    with _editing(folder) as weights:
        for name in weights:
            if name.endswith("A_log"):
                weights[name].fill_(-6)
    return folder


def deepseek(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """MLA, with the real latent of 512 + 64 values a token, which is all that GPU kernels take."""
    return _save(folder, "deepseek_v3", seed, _latent_settings(overrides))


def deepseek_sparse(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """`deepseek` with an indexer, which has a cache of its own in each layer. It needs a GPU."""
    overrides = {"dtype": "bfloat16", "num_attention_heads": 64} | overrides
    return _save(folder, "deepseek_v32", seed, _latent_settings(overrides))


def deepseek_mtp(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """`deepseek` with a layer for multi-token prediction, whose drafts are nearly all rejected."""
    layers = (_SHAPE | overrides)["num_hidden_layers"]
    deepseek(folder, seed, **(overrides | {"num_hidden_layers": layers + 1}))
    with _editing(folder, num_hidden_layers=layers, num_nextn_predict_layers=1) as weights:
        norm, embedding = weights["model.norm.weight"], weights["model.embed_tokens.weight"]
        added = {
            "enorm": norm,
            "hnorm": norm,
            "eh_proj": _random(seed, len(norm), 2 * len(norm)).to(norm.dtype),
            "embed_tokens": embedding,
            "shared_head.norm": norm,
            "shared_head.head": weights["lm_head.weight"],
        }
        weights |= {f"model.layers.{layers}.{name}.weight": w.clone() for name, w in added.items()}
    return folder


def eagle(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """An EAGLE drafter for `llama` of the same shape. Its drafts are nearly all rejected."""
    llama(folder, seed, **(overrides | {"num_hidden_layers": 1}))
    with _editing(folder) as weights:
        norm = weights["model.norm.weight"]
        layer = {k.removeprefix("model."): w for k, w in weights.items() if ".layers." in k}
        del layer["layers.0.input_layernorm.weight"]
        weights.clear()
        weights |= layer | {"fc.weight": _random(seed, len(norm), 2 * len(norm)).to(norm.dtype)}
    return folder


def llava(folder: Path, seed: int = 0, **overrides: Any) -> Path:
    """`llama` with a vision tower. An image takes 256 tokens, in place of "<image>"."""
    import transformers

    text = _SHAPE | overrides
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        text_config=text,
        vision_config=vision | {"num_hidden_layers": 2, "image_size": 64, "patch_size": 4},
        image_token_index=_SPECIAL_TOKENS.index("<image>"),
        image_seq_length=256,
        dtype=text["dtype"],
    )
    _save_seeded(folder, transformers.AutoModelForImageTextToText, config, seed)
    with _editing(folder) as weights:  # vLLM expects the names in published checkpoints.
        for name in [name for name in weights if name.startswith("vision_tower.")]:
            weights[name.replace(".", ".vision_model.", 1)] = weights.pop(name)
    tokenizer = _tokenizer()
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)
    return folder


def lora(folder: Path, model: Path, seed: int = 0, rank: int = 8) -> Path:
    """An adapter for a saved model's key and value projections, so it changes the KV."""
    from safetensors.torch import load_file, save_file

    targets = ["k_proj", "v_proj"]
    weights = {}
    for name, weight in load_file(model / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if module.endswith(tuple(targets)):
            outputs, inputs = weight.shape
            a, b = _random(seed, rank, inputs + outputs).split([inputs, outputs], 1)
            weights[f"base_model.model.{module}.lora_A.weight"] = a.contiguous()
            weights[f"base_model.model.{module}.lora_B.weight"] = b.T.contiguous()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def image_message(text: str, seed: int = 0) -> list[dict[str, Any]]:
    """For `Server.chat` on `llava`: an image of seeded noise, then `text`."""
    from PIL import Image

    png = io.BytesIO()
    Image.frombytes("RGB", (64, 64), random.Random(seed).randbytes(64 * 64 * 3)).save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": content}]


def prompt_embeds(length: int, seed: int = 0, hidden_size: int = _SHAPE["hidden_size"]) -> str:
    """Seeded embeddings, for `Server.complete(None, prompt_embeds=...)`."""
    import torch

    saved = io.BytesIO()
    torch.save(_random(seed, length, hidden_size), saved)
    return base64.b64encode(saved.getvalue()).decode()


def _latent_settings(overrides: dict[str, Any]) -> dict[str, Any]:
    settings = {
        "num_key_value_heads": overrides.get("num_attention_heads", _SHAPE["num_attention_heads"]),
        "kv_lora_rank": 512,
        "q_lora_rank": 64,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_intermediate_size": 64,
    }
    return settings | overrides


def _layer_types(overrides: dict[str, Any], other: str) -> list[str]:
    layers = (_SHAPE | overrides)["num_hidden_layers"]
    return ["full_attention" if i % 2 else other for i in range(layers)]


def _save(folder: Path, model_type: str, seed: int, settings: dict[str, Any]) -> Path:
    # Imported late: they take seconds, and a caller may only want `prompt`.
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **(_SHAPE | settings))
    _save_seeded(folder, AutoModelForCausalLM, config, seed)
    _tokenizer().save_pretrained(folder)
    return folder


def _save_seeded(folder: Path, model_class: Any, config: Any, seed: int) -> None:
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model_class.from_config(config).save_pretrained(folder)


@contextlib.contextmanager
def _editing(folder: Path, **config: Any) -> Iterator[dict[str, Any]]:
    """Yields a saved model's weights, then writes them back, with changes to its config."""
    from safetensors.torch import load, save_file

    weights_file, config_file = folder / "model.safetensors", folder / "config.json"
    weights = load(weights_file.read_bytes())
    yield weights
    save_file(weights, weights_file)
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | config))


def _random(seed: int, *shape: int) -> Any:
    import torch

    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * _SHAPE["initializer_range"]


def _tokenizer() -> Any:
    """One token a character, so that every id is printable."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    characters = ["\n", *map(chr, range(32, 127)), *map(chr, range(0x100, 0x100 + VOCAB_SIZE))]
    vocab = {token: i for i, token in enumerate([*_SPECIAL_TOKENS, *characters][:VOCAB_SIZE])}
    tokenizer = Tokenizer(models.BPE(vocab, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for message in messages %}{{ message['content'] }}\n{% endfor %}",
    )
