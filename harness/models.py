"""Tiny models with seeded weights, saved as vLLM loads them. Nothing is downloaded.

Each function writes to `folder` and returns it. `seed` picks the weights, and other keywords
override the transformers config (`dtype="bfloat16"`, `num_hidden_layers=8`).
"""

import random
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


def _save(folder: Path, model_type: str, seed: int, settings: dict[str, Any]) -> Path:
    # Imported late: they take seconds, and a caller may only want `prompt`.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **(_SHAPE | settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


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
