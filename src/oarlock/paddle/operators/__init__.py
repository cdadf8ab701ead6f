"""The translation table's entries, one module a family. Importing a module adds them; `table` explains the notation."""

from oarlock.paddle.operators import (  # noqa: F401
    arithmetic,
    collectives,
    convolution,
    creation,
    decoding,
    detection,
    indexing,
    layers,
    losses,
    optimizers,
    pointwise,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    tables,
)
