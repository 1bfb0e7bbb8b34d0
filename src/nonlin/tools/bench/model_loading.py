"""A transformers model by name, with inputs to train it on."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from nonlin.dtypes import DType
from nonlin.extras import MissingExtraError
from nonlin.frontends.torch.plans import TO_TORCH

# Built with random weights from these model types, whose default configurations they are.
_IMAGE_MODELS = {"mobilenet_v2": "mobilenet_v2", "pp_lcnet": "pp_lcnet", "resnet50": "resnet"}
# The published rows that are not at the default length.
_LENGTHS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 512}


def load(name: str, dtype: DType, device: str) -> Any:
    torch.manual_seed(0)
    if name in _IMAGE_MODELS:
        config = transformers.AutoConfig.for_model(_IMAGE_MODELS[name], num_labels=1000)
        builder = transformers.AutoModelForImageClassification
        return builder.from_config(config, dtype=TO_TORCH[dtype]).to(device)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot load {name!r}: give a Hugging Face name, a folder, or one of "
            f"{', '.join(_IMAGE_MODELS)} ({str(error).splitlines()[0]})"
        ) from error
    architecture = (config.architectures or ["AutoModel"])[0]
    builder = getattr(transformers, architecture, transformers.AutoModel)
    return builder.from_pretrained(name, dtype=TO_TORCH[dtype]).to(device)


def example_inputs(name: str, model: Any, batch: int | None, length: int | None) -> dict[str, Any]:
    """Random data, with the model's main input first."""
    config, kind = model.config.get_text_config(), model.main_input_name
    vocabulary = getattr(config, "vocab_size", 0)
    if kind == "input_ids":
        longest = getattr(config, "max_position_embeddings", None) or float("inf")
        if length and length > longest:
            raise ValueError(f"{name} takes at most {longest} tokens, not {length}")
        length = length or int(min(_LENGTHS.get(name, 256), longest))
        x = torch.randint(vocabulary, (batch or max(1, 1024 // length), length))
    elif kind == "pixel_values":
        side = length or getattr(config, "image_size", 224)
        sides = side if isinstance(side, list | tuple) else (side, side)
        x = torch.randn(batch or 16, getattr(config, "num_channels", 3), *sides, dtype=model.dtype)
    elif kind == "input_features" and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        x = torch.randn(batch or 1, config.num_mel_bins, frames, dtype=model.dtype)
    elif kind == "input_values":
        x = torch.randn(batch or 4, length or 16000, dtype=model.dtype)
    else:
        raise ValueError(f"{name} takes {kind}, for which the benchmark cannot make up data")
    inputs = {kind: x}
    if model.config.is_encoder_decoder and vocabulary:
        tokens = x if kind == "input_ids" else torch.randint(vocabulary, (len(x), 32))
        inputs["decoder_input_ids"] = tokens
    return {key: value.to(model.device) for key, value in inputs.items()}


def for_training(model: Any, *, lora: bool, checkpointing: bool) -> Any:
    model.config.use_cache = False
    if checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)()  # its name in older releases
    if lora:
        try:
            import peft
        except ModuleNotFoundError as error:
            raise MissingExtraError("LoRA needs peft: run pip install peft") from error
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    return model.train()
