"""Exports tiny decoders with random weights from PyTorch. It needs torch, transformers and onnxscript.

    python export_pytorch.py FOLDER [NAME ...]

A name is FAMILY-ATTENTION-EXPORTER-OPSET, such as llama-sdpa-dynamo-23, with -f16 at its end for half floats.
"""

import sys
from pathlib import Path

import onnx
import torch
import transformers

COMMITTED = ["llama-sdpa-dynamo-23", "gpt2-eager-script-17", "phi3-sdpa-dynamo-18-f16"]
LAYERS, HEADS, HEAD_SIZE, VOCABULARY = 2, 4, 8, 64


def configure(family: str) -> transformers.PretrainedConfig:
    width = HEADS * HEAD_SIZE
    shared = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        return transformers.GPT2Config(
            n_embd=width, n_inner=width, n_layer=LAYERS, n_head=HEADS, n_positions=160, **shared
        )
    extra = {
        "phi3": {"sliding_window": 6},
        "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "head_dim": HEAD_SIZE},
    }
    return transformers.AutoConfig.for_model(
        family,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS // 2,
        pad_token_id=0,
        **shared,
        **extra.get(family, {}),
    )


class WithPast(torch.nn.Module):
    """A language model whose KV cache is a list of tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, past: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def strip(model: onnx.ModelProto) -> None:
    """Removes what the exporter notes about its own machine, and the shapes that it inferred."""
    graph = model.graph
    del graph.value_info[:]
    for part in [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for node in graph.node:
        node.ClearField("name")


def export(name: str, path: Path) -> None:
    family, attention, exporter, opset, *half = name.split("-")
    torch.manual_seed(0)
    config, dtype = configure(family), torch.float16 if half else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
    caches = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    past = [torch.randn(2, getattr(config, "num_key_value_heads", HEADS), 5, HEAD_SIZE, dtype=dtype) for _ in caches]
    ids, mask = torch.randint(VOCABULARY, (2, 3)), torch.ones(2, 8, dtype=torch.int64)
    mask[0, :2] = 0
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{cache}" for cache in caches)]
    outputs = ["logits", *(f"present.{cache}" for cache in caches)]
    new, total = {0: "batch", 1: "new"}, {0: "batch", 1: "total"}
    axes = [new, total, new, *[{0: "batch", 2: "past"}] * len(caches)]
    if exporter == "dynamo":
        options = {"dynamic_shapes": (*axes[:3], axes[3:]), "external_data": False, "verbose": False}
    else:
        axes += [new, *[{0: "batch", 2: "total"}] * len(caches)]
        options = {"dynamic_axes": dict(zip(inputs + outputs, axes, strict=True))}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        WithPast(model).eval(),
        (ids, mask, torch.arange(5, 8).repeat(2, 1), past),
        path,
        input_names=inputs,
        output_names=outputs,
        opset_version=int(opset),
        dynamo=exporter == "dynamo",
        **options,
    )
    exported = onnx.load(path)
    strip(exported)
    onnx.save(exported, path)


if __name__ == "__main__":
    for name in sys.argv[2:] or COMMITTED:
        export(name, Path(sys.argv[1], name, "model.onnx"))
