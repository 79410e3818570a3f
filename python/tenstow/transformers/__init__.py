"""The part of `onnxruntime.transformers` that inference uses. After the swap, the installed one supplies the rest."""

from tenstow import _installed


def __getattr__(name: str) -> object:
    return _installed.tool(__name__, name)
