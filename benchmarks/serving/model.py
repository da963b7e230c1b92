"""A Llama of any shape with seeded random weights, built in seconds.

vLLM's dummy weights are so small that the answer ignores the KV cache, and then no comparison of
answers could fail. These make attention selective, so wrong KV gives a wrong answer.
"""

import json
from dataclasses import dataclass
from pathlib import Path

# The spread of attention scores. At 1, attention is near uniform and averages the context away.
_QUERY_GAIN = 3.0


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    hidden: int
    intermediate: int
    vocabulary: int = 512
    head_size: int = 128
    dtype: str = "float32"

    @property
    def bytes_per_token(self) -> int:
        item_bytes = 4 if self.dtype == "float32" else 2
        return self.layers * 2 * self.kv_heads * self.head_size * item_bytes


def build(shape: Shape, parent: Path) -> Path:
    """Returns the model's folder, and writes it the first time."""
    folder = parent / "-".join(map(str, vars(shape).values()))
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    _save_weights(shape, folder)
    _save_tokenizer(shape, folder)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "vocab_size": shape.vocabulary,
        "head_dim": shape.head_size,
        "dtype": shape.dtype,
        "max_position_embeddings": 1 << 18,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _save_weights(shape: Shape, folder: Path) -> None:
    import torch

    generator = torch.Generator().manual_seed(0)
    dtype = getattr(torch, shape.dtype)

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> torch.Tensor:
        return torch.randn(outputs, inputs, generator=generator).mul_(gain / inputs**0.5).to(dtype)

    hidden, norm = shape.hidden, torch.ones(shape.hidden, dtype=dtype)
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    layer = {
        "input_layernorm": norm,
        "self_attn.q_proj": matrix(queries, hidden, _QUERY_GAIN),
        "self_attn.k_proj": matrix(keys, hidden),
        "self_attn.v_proj": matrix(keys, hidden),
        "self_attn.o_proj": matrix(hidden, queries),
        "post_attention_layernorm": norm,
        "mlp.gate_proj": matrix(shape.intermediate, hidden),
        "mlp.up_proj": matrix(shape.intermediate, hidden),
        "mlp.down_proj": matrix(hidden, shape.intermediate),
    }
    weights = {
        "model.embed_tokens": matrix(shape.vocabulary, hidden, hidden**0.5),
        "model.norm": norm,
        "lm_head": matrix(shape.vocabulary, hidden),
    }
    # Every layer has the same weights, which this format stores once: 2.5 GB for an 8B model.
    weights |= {f"model.layers.{i}.{k}": w for i in range(shape.layers) for k, w in layer.items()}
    torch.save({f"{name}.weight": w for name, w in weights.items()}, folder / "pytorch_model.bin")


def _save_tokenizer(shape: Shape, folder: Path) -> None:
    """A word for every id, since vLLM's benchmark client returns only text."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({f"w{i}": i for i in range(shape.vocabulary)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
