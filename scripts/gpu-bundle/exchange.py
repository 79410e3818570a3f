"""Passes tensors between PyTorch and Tenstow by DLPack, on the card, and fails unless their values arrive."""

import tenstow
import torch

COUNT = 1 << 22


def keep_stream_busy() -> None:
    square = torch.zeros(4096, 4096, device="cuda")
    for _ in range(8):
        square = square @ square


def main() -> None:
    expected = torch.arange(COUNT, dtype=torch.float32)
    with torch.cuda.stream(torch.cuda.Stream()):
        # The values are still being made when Tenstow takes them.
        theirs = torch.zeros(COUNT, device="cuda")
        keep_stream_busy()
        ours = tenstow.Tensor.from_dlpack(torch.arange(COUNT, out=theirs))
        assert (ours.numpy() == expected.numpy()).all(), "Tenstow read PyTorch's tensor too early"

        # The copy is still queued when the loan ends, and Tenstow reuses the memory.
        borrowed = torch.from_dlpack(ours)
        assert borrowed.is_cuda, "the tensor left the card"
        keep_stream_busy()
        copy = borrowed.clone()
        del borrowed, ours
        tenstow.Tensor(torch.zeros(COUNT).numpy(), device="cuda").numpy()
        assert torch.equal(copy.cpu(), expected), "Tenstow reused memory that PyTorch was still reading"
    print("both ways, on a busy stream")


if __name__ == "__main__":
    main()
