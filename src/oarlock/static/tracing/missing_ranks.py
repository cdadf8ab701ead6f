"""Bring into the pairing check a rank whose program lacks the collectives that the others' have.

Such a rank cannot tell that it should join: it may be running the function alone. So each rank posts its groups in the
job's key-value store, and one whose code names a collective, but whose trace has none, polls there for a short while.
"""

import collections
import inspect
import json
import os
import time
from typing import Any

from oarlock.comm.world import current
from oarlock.static.passes.pairing import Ranks, collectives
from oarlock.static.tracing.tracer import Recording

WAIT_SECONDS = 5.0
_COLLECTIVES = {"broadcast", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier", "full_tensor"}
_made: collections.Counter[str] = collections.Counter()


class RollCall:
    def __init__(self, function: Any) -> None:
        code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
        self._place: str | None = (
            code and f"{os.path.basename(code.co_filename)}:{code.co_qualname}:{code.co_firstlineno}"
        )

    def groups_expecting_us(self, recording: Recording) -> list[Ranks]:
        """Those in which another rank's first program of this function has collectives, if ours has none at all."""
        place, self._place = self._place, None
        own = list(collectives(recording.graph))
        if place is None or not _COLLECTIVES & recording.guards.code_names or (job := current().job) is None:
            return []
        _made[place] += 1
        keys = [f"static function {place} {_made[place]} rank {rank}" for rank in range(job.size)]
        job.store.set(keys[job.rank], json.dumps(own))
        deadline = time.monotonic() + WAIT_SECONDS
        while not own and not job.store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.01)
        posted = [json.loads(job.store.get(key)) for key in keys if not own and job.store.check([key])]
        return sorted({tuple(ranks) for groups in posted for ranks in groups if job.rank in ranks})
