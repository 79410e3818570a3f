"""Makes the tiny random decoders in this folder that come from ONNX Runtime GenAI's model builder.

Usage: python build_genai.py [NAME...]. It needs torch, transformers and onnxruntime-genai, which the tests do not.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import tokenizers
import torch
import transformers
from onnxruntime_genai.models import builder

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
TIED = {"tie_word_embeddings": True}
# Phi-3 changes to another rotary table after 64 positions.
LONG_ROPE = {
    "original_max_position_embeddings": 64,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + step / 20 for step in range(8)],
        "long_factor": [1 + step / 2 for step in range(8)],
    },
}


class Build(NamedTuple):
    """A kind of model in `transformers`, with settings beyond `SIZES`, and what the builder is asked for."""

    model_type: str
    settings: dict[str, Any]
    precision: str = "int4"
    provider: str = "cpu"
    options: str = ""


BUILDS = {
    "llama-int4": Build("llama", TIED),
    "llama-q4f16": Build("llama", TIED, provider="webgpu"),
    "qwen2-int8": Build("qwen2", TIED, precision="int8"),
    "qwen3-int4": Build("qwen3", {"head_dim": 16}, options="is_symmetric=false block_size=16"),
    "phi3-int4": Build("phi3", LONG_ROPE),
}


def save_checkpoint(build: Build, folder: Path) -> None:
    """Saves a model with random weights, and a tokenizer of single bytes, which the builder insists on."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(build.model_type, **SIZES | build.settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Untrained weights are too small for attention to matter, and leave the norms and biases at 1 and 0.
    for weight in model.parameters():
        spread = weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.1
        weight.data = torch.randn_like(weight) * spread + (weight.data if weight.ndim == 1 else 0)
    model.save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: index for index, text in enumerate(alphabet)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def make(build: Build, folder: Path) -> None:
    """Writes `model.onnx`, with its weights inside, and `genai_config.json` to `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        source, built, cache = (Path(scratch, name) for name in ("source", "built", "cache"))
        save_checkpoint(build, source)
        arguments = (None, str(source), str(built), build.precision, build.provider, str(cache))
        options = builder.parse_extra_options(*arguments, ["hf_token=false", *build.options.split()])
        builder.create_model(*arguments, **options)
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(onnx.load(built / "model.onnx"), folder / "model.onnx")
        shutil.copy(built / "genai_config.json", folder)


if __name__ == "__main__":
    for name in sys.argv[1:] or BUILDS:
        make(BUILDS[name], Path(__file__).parent / name)
