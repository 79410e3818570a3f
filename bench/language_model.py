"""Builds a Llama model for all three runtimes: ONNX Runtime GenAI's `int4` build, and a `.gguf` file in Q4_0.

Both round each block of 32 weights to four bits around zero, with one scale.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def locate(root: Path, model: str) -> Path:
    """`model` if it is a folder, or else the build of that repository under `root`, which is made if it is missing."""
    if Path(model).is_dir():
        return Path(model)
    folder = root / f"{Path(model).name}-int4"
    if not folder.exists():
        from huggingface_hub import hf_hub_download

        [checkpoint] = {Path(hf_hub_download(model, name)).parent for name in FILES}
        unfinished = root / f"{folder.name}.unfinished"
        unfinished.mkdir(parents=True, exist_ok=True)
        build_gguf(checkpoint, unfinished / "model.gguf")
        build_onnx(checkpoint, unfinished)
        unfinished.rename(folder)
    return folder


def build_onnx(checkpoint: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--input={checkpoint}", f"--output={folder}", f"--cache_dir={scratch}", "--precision=int4"]
        flags += ["--execution_provider=cpu", "--extra_options", "hf_token=false"]
        subprocess.run(
            [sys.executable, "-m", "onnxruntime_genai.models.builder", *flags], stdout=sys.stderr, check=True
        )


def interleave_halves(weight: Any, head_size: int) -> Any:
    """The rows of a query or key projection in llama.cpp's order, where the two features of a rotation are adjacent."""
    order = [row for first in range(head_size // 2) for row in (first, first + head_size // 2)]
    return weight.reshape(-1, head_size, weight.shape[1])[:, order].reshape(weight.shape)


def build_gguf(checkpoint: Path, path: Path) -> None:
    """Writes the weights and no tokenizer, since the comparison feeds tokens."""
    import gguf
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        sys.exit("only a Llama model without scaled rotations can be built here; give a folder with both files instead")
    file = gguf.GGUFWriter(path, "llama")
    settings = {
        "tokenizer_model": "none",
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "key_length": config.head_dim,
        "value_length": config.head_dim,
        "rope_dimension_count": config.head_dim,
        "rope_freq_base": float(config.rope_parameters["rope_theta"]),
        "layer_norm_rms_eps": config.rms_norm_eps,
    }
    for key, value in settings.items():
        getattr(file, f"add_{key}")(value)

    renaming = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A head that is tied to the embedding is one parameter, and so is written once.
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_halves(weight, config.head_dim)
        kind = gguf.GGMLQuantizationType["Q4_0" if weight.ndim == 2 else "F32"]
        file.add_tensor(renaming.get_name(name, [".weight"]), gguf.quantize(weight, kind), raw_dtype=kind)
    for write in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close):
        write()
