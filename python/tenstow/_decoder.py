"""Language models, a few tokens at a time."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Iterable, Sized
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeAlias, cast

from tenstow import _native
from tenstow._device import Device, count, resolve
from tenstow._errors import InvalidInput
from tenstow._model import opening

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

CacheType: TypeAlias = Literal["f32", "f16", "int8"]


class Decoder:
    """A language model with a KV cache of `context` tokens. It gets all its memory as it opens.

    `path` is an `.onnx` or `.stow` file, or a folder that holds one. `memory_limit`, in bytes or as text such as
    `"256MiB"`, bounds the weights, the cache and the work together. `cache` is the type of the keys and values: `f16`
    by default, or else that with which a `.stow` file was compiled. Threads that share a decoder take turns.

        decoder = Decoder("smollm2", context=2048, memory_limit="256MiB")
        token = decoder.feed(prompt).argmax()
        token = decoder.feed([token]).argmax()
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        context: int = 2048,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        device: Device | str = "cpu",
        cache: CacheType | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"expected the path of a model or of its folder, but got a {type(path).__name__}")
        if not isinstance(cache, str | None):
            raise InvalidInput(f"cache must be 'f32', 'f16' or 'int8', but is {cache!r}")
        if isinstance(device, Device) and threads is not None:
            raise InvalidInput("a Device that is open keeps its threads; give threads to Device() instead")
        self._device = resolve(device, memory_limit, threads)
        with opening(path) as name:
            self._native = _native.Decoder(name, count(context, "context"), cache, self._device._native)
        self._context, self._vocab_size, self._cache = self._native.describe()

    def feed(self, ids: Iterable[SupportsIndex]) -> NDArray[np.float32]:
        """Appends the tokens, and returns the logits of the next one, as a new vector of `vocab_size` values.

        A feed that fails, or that Ctrl-C stops, appends nothing.
        """
        import numpy as np

        return np.asarray(self._native.feed(self._tokens(ids)))

    def truncate(self, n: int) -> None:
        """Keeps only the first `n` tokens. Zero starts a new text."""
        self._native.truncate(count(n, "the length"))

    def len(self) -> int:
        """How many tokens the decoder holds. `len(decoder)` is the same."""
        return self._native.len()

    @property
    def context(self) -> int:
        """The most tokens that the decoder can hold: what was asked for, unless the model has fewer positions."""
        return self._context

    @property
    def vocab_size(self) -> int:
        """The number of logits. Tokens are below it."""
        return self._vocab_size

    @property
    def cache(self) -> CacheType:
        """The type of the keys and values in the cache."""
        return cast(CacheType, self._cache)

    @property
    def device(self) -> Device:
        """The device that the decoder runs on, which knows its memory."""
        return self._device

    def __len__(self) -> int:
        return self._native.len()

    def __repr__(self) -> str:
        return f"<tenstow.Decoder on {self._device.name}, with a context of {self._context} in {self._cache}>"

    def _tokens(self, ids: Any) -> list[int]:
        if hasattr(ids, "tolist"):
            ids = ids.tolist()
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise InvalidInput(f"expected a list or an array of tokens, but got {ids!r:.40}")
        # An iterator may have no end.
        ids = list(ids if isinstance(ids, Sized) else itertools.islice(ids, self._context + 1))
        # Tokenizers return a batch of one text.
        if len(ids) == 1 and isinstance(ids[0], list):
            [ids] = ids
        return [self._token(value) for value in ids]

    def _token(self, value: Any) -> int:
        try:
            token = operator.index(value)
        except TypeError:
            token = -1
        if isinstance(value, bool) or not 0 <= token < self._vocab_size:
            raise InvalidInput(f"a token must be a whole number from 0 to {self._vocab_size - 1}, but is {value!r:.40}")
        return token
