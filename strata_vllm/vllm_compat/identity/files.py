"""The files besides weights and config.json that vLLM reads, and that change KV."""

import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files
from vllm.transformers_utils.repo_utils import try_get_local_file

from strata_vllm.vllm_compat.identity.values import digest

_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# vLLM's version covers its code. The others supply only containers and the CPU engine's operators.
_KNOWN_PACKAGES = {"vllm", "torch", "strata_vllm"}


def counted_files(vllm_config: Any, models: list[Any]) -> dict[str, str]:
    """Digests of the files' content, by purpose."""
    model, quant_config = vllm_config.model_config, vllm_config.quant_config
    media = model.multimodal_config
    processors = _find(model, *_PROCESSOR_FILES) if media else []
    quantization = _find(model, *quant_config.get_config_filenames()) if quant_config else []
    given = [
        getattr(model.hf_config, "quantization_config_file", None),
        media and media.mm_encoder_fp8_scale_path,
    ]
    files = {
        "processor files": processors,
        "quantization files": [*quantization, *map(Path, filter(None, given))],
        "code": [*_layer_code(models), *_remote_code(model, processors)],
    }
    return {
        purpose: digest({hashlib.sha256(path.read_bytes()).hexdigest() for path in paths})
        for purpose, paths in files.items()
        if paths
    }


def _layer_code(models: list[Any]) -> Iterator[Path]:
    """Source files of the layers that plugins, transformers or the model's own folder supply."""
    classes = {type(module) for model in models for module in model.modules()}
    for name in {base.__module__ for cls in classes for base in cls.__mro__}:
        package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
        if file and package not in _KNOWN_PACKAGES | sys.stdlib_module_names:
            yield from _with_imports(file) if package == "transformers_modules" else [Path(file)]


def _remote_code(model: Any, processors: list[Path]) -> Iterator[Path]:
    """Remote code of the config and the processors. `_layer_code` finds any that layers use."""
    if not model.trust_remote_code:
        return
    for config in (model.hf_config.to_dict(), *(json.loads(p.read_bytes()) for p in processors)):
        for kind, reference in (config.get("auto_map") or {}).items():
            if kind.endswith(("Config", "Processor", "FeatureExtractor")):
                for script in _find(model, f"{str(reference).rpartition('.')[0]}.py"):
                    yield from _with_imports(script)


def _with_imports(script: str | Path) -> Iterator[Path]:
    return map(Path, [script, *get_relative_import_files(script)])


def _find(model: Any, *names: str) -> list[Path]:
    """Looks in the model's folder, or in the hub's cache."""
    revision = getattr(model.revision, "resolved", None) or model.revision
    found = (try_get_local_file(model.model, name, revision) for name in names)
    return [path for path in found if isinstance(path, Path)]
