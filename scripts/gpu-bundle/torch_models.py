"""Times PyTorch eager on the models of `bench-cuda`, from inputs on the host to outputs there.

Each argument is a mode of that program, such as "resnet50 8". For each, a line has the mode, a tab, the median
milliseconds, a tab, and the card's limit: the milliseconds that the model's products would take at the rate of a huge
GEMM, or its weights at the rate of a huge copy, whichever is more. A first line has those rates.

`float32` is true `float32`, in convolutions too. The decoder's weights are `float16`, since eager has no faster form.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

DECODERS = {"135m": (49_152, 30, 9, 3, 576, 1536), "1b": (128_256, 16, 32, 8, 2048, 8192)}


@dataclass
class Job:
    run: Callable[[], object]
    dtype: torch.dtype
    # What Tenstow's form of the model has to read.
    weight_bytes: float


def size_of(modules: nn.Module) -> int:
    return sum(weight.nbytes for weight in modules.parameters())


def resnet50(batch: int) -> Job:
    def conv(channels: int, features: int, size: int, stride: int = 1) -> nn.Module:
        return nn.Conv2d(channels, features, size, stride, size // 2)

    stem, head, blocks, channels = conv(3, 64, 7, 2), nn.Linear(2048, 1000), [], 64
    for count, width in [(3, 64), (4, 128), (6, 256), (3, 512)]:
        for index in range(count):
            stride, relu = 2 if index == 0 and width > 64 else 1, nn.ReLU(inplace=True)
            path = [conv(channels, width, 1), relu, conv(width, width, 3, stride), relu, conv(width, 4 * width, 1)]
            blocks.append((nn.Sequential(*path), conv(channels, 4 * width, 1, stride) if index == 0 else nn.Identity()))
            channels = 4 * width
    whole = nn.ModuleList([stem, head, *(part for block in blocks for part in block)]).cuda()
    image = torch.randn(batch, 3, 224, 224)

    def run() -> object:
        x = functional.max_pool2d(stem(image.cuda()).relu_(), 3, 2, 1)
        for path, shortcut in blocks:
            x = path(x).add_(shortcut(x)).relu_()
        return head(x.mean((2, 3))).cpu()

    return Job(run, torch.float32, size_of(whole))


def transformer(batch: int, length: int, dtype: torch.dtype) -> Job:
    vocabulary, heads, width = 30_522, 12, 384
    table = torch.randn(vocabulary, width, device="cuda", dtype=dtype)
    sizes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    layers = [[nn.Linear(*size) for size in sizes] + [nn.LayerNorm(width)] for _ in range(6)]
    whole = nn.ModuleList(part for layer in layers for part in layer).to("cuda", dtype)
    ids, mask = torch.randint(vocabulary, (batch, length)), torch.zeros(batch, 1, 1, length, dtype=dtype)

    def run() -> object:
        x, added = functional.embedding(ids.cuda(), table), mask.cuda()
        for *projections, out, up, down, norm in layers:
            split = [project(x).view(batch, length, heads, -1).transpose(1, 2) for project in projections]
            attended = functional.scaled_dot_product_attention(*split, attn_mask=added)
            x = norm(out(attended.transpose(1, 2).reshape(batch, length, width)) + x)
            x = norm(down(functional.gelu(up(x))) + x)
        return x.float().cpu()

    return Job(run, dtype, size_of(whole))


def token(size: str, context: int) -> Job:
    vocabulary, count, heads, kv_heads, width, hidden = DECODERS[size]
    depth, weights = width // heads, []

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.float16) / shape[-1] ** 0.5

    def matrix(rows: int, columns: int) -> Tensor:
        weights.append(noise(rows, columns))
        return weights[-1]

    sizes = [((heads + 2 * kv_heads) * depth, width), (width, width), (2 * hidden, width), (width, hidden)]
    layers = [[matrix(*size) for size in sizes] + [noise(2, 1, kv_heads, context + 1, depth)] for _ in range(count)]
    table, gain, cos, sin = matrix(vocabulary, width), noise(width), noise(depth), noise(depth)
    ids = torch.ones(1, dtype=torch.int64)

    def run() -> object:
        x = functional.embedding(ids.cuda(), table)
        for qkv, out, gate_and_up, down, cache in layers:
            projected = functional.linear(functional.rms_norm(x, [width], gain), qkv).view(1, -1, 1, depth)
            turning = projected[:, : heads + kv_heads]
            turned = torch.addcmul(turning * cos, turning.roll(depth // 2, -1), sin)
            cache[0, :, :, context:], cache[1, :, :, context:] = turned[:, heads:], projected[:, -kv_heads:]
            attended = functional.scaled_dot_product_attention(turned[:, :heads], *cache, enable_gqa=True)
            x = torch.addmm(x, attended.reshape(1, width), out.T)
            gate, up = functional.linear(functional.rms_norm(x, [width], gain), gate_and_up).chunk(2, -1)
            x = torch.addmm(x, functional.silu(gate) * up, down.T)
        return functional.linear(functional.rms_norm(x, [width], gain), table).float().cpu()

    # A weight has four bits, and 32 of them share a `float32` scale.
    return Job(run, torch.float16, sum(weight.numel() for weight in weights) * (0.5 + 4 / 32))


def job_of(mode: str) -> Job:
    match mode.split():
        case ["resnet50", batch]:
            return resnet50(int(batch))
        case ["transformer" | "half-transformer" as kind, batch, length]:
            return transformer(int(batch), int(length), torch.float32 if kind == "transformer" else torch.float16)
        case ["token", size, context]:
            return token(size, int(context))
    raise SystemExit(f"there is no mode '{mode}'")


def median_seconds(run: Callable[[], object], duration: float = 1.0) -> float:
    for _ in range(5):
        run()
    torch.cuda.synchronize()
    times, began = [], time.perf_counter()
    while (start := time.perf_counter()) < began + duration:
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def gemm_rate(dtype: torch.dtype) -> float:
    square = torch.randn(8192, 8192, device="cuda", dtype=dtype)
    return 2 * 8192**3 / median_seconds(lambda: square @ square, 0.2)


def copy_rate() -> float:
    """The bytes that are read or written in a second."""
    source, target = torch.empty(2, 512 << 20, device="cuda", dtype=torch.uint8)
    return 2 * int(source.nbytes) / median_seconds(lambda: target.copy_(source), 0.2)


def main(modes: list[str]) -> None:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.set_float32_matmul_precision("highest")
    flop_rates, byte_rate = {dtype: gemm_rate(dtype) for dtype in (torch.float32, torch.float16)}, copy_rate()
    single, half = (rate / 1e12 for rate in flop_rates.values())
    print(f"limits\t{single:.0f} TFLOP/s in float32, {half:.0f} in float16; {byte_rate / 1e9:.0f} GB/s", flush=True)
    for mode in modes:
        job = job_of(mode)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            # The counter does not know grouped heads, and a token is limited by its bytes anyway.
            if not mode.startswith("token"):
                job.run()
        limit = max(counter.get_total_flops() / flop_rates[job.dtype], job.weight_bytes / byte_rate)
        with torch.inference_mode():
            print(f"{mode}\t{1e3 * median_seconds(job.run):.3f}\t{1e3 * limit:.3f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
