"""What random graphs are made of. Importing a module registers its recipes."""

from random_graphs.recipes import (
    attention,
    classical,
    control,
    elementwise,
    images,
    indexing,
    narrow,
    patterns,
    products,
    quantized,
    recurrent,
    reductions,
    sequences,
    shapes,
    sizes,
    streaming,
)

__all__ = [
    "attention",
    "classical",
    "control",
    "elementwise",
    "images",
    "indexing",
    "narrow",
    "patterns",
    "products",
    "quantized",
    "recurrent",
    "reductions",
    "sequences",
    "shapes",
    "sizes",
    "streaming",
]
