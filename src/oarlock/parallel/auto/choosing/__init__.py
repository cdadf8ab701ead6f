"""Choose how to spread a model: the mesh, the stages, the microbatches, ZeRO, and what to recompute.

`workload` profiles the model, `estimate` prices one arrangement from that, and `search` finds the fastest that fit.
`ol.parallelize` asks through `chooser`, and `oarlock plan` asks `search` directly. Every rank decides alike.
"""

from oarlock.parallel.auto.choosing.chooser import Choice, Chooser

__all__ = ["Choice", "Chooser"]
