"""The KV that one token takes, from a model's config alone."""

from pathlib import Path

# The KV cache has the model's 16-bit type unless the server asks for another.
_VALUE_BYTES = 2


def token_bytes(model: str) -> int:
    """Raises ValueError, or OSError for a model that cannot be found."""
    path = Path(model).expanduser()
    if model.startswith(("/", ".", "~")) and not path.exists():
        raise ValueError("there is no such folder")
    from transformers import AutoConfig

    source = path if path.exists() else model
    config = AutoConfig.from_pretrained(source, trust_remote_code=False).get_text_config()
    try:
        layers, heads = config.num_hidden_layers, config.num_attention_heads
        if latent := getattr(config, "kv_lora_rank", None):
            values = latent + config.qk_rope_head_dim
        else:
            head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
            values = 2 * head_size * (getattr(config, "num_key_value_heads", None) or heads)
    except AttributeError as error:
        raise ValueError(f"its config has no {error.name}") from None
    # Windows and recurrent states are stored only where a prompt ends, which adds little.
    if kinds := getattr(config, "layer_types", None):
        layers = sum(kind in ("full_attention", "attention") for kind in kinds) or layers
    return layers * values * _VALUE_BYTES
