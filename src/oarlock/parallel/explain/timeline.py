"""A pipeline's timeline, a lane for each rank along "pp", as text and as HTML."""

from typing import NamedTuple

from oarlock.parallel.explain.markup import Markup, tag
from oarlock.parallel.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, Span

_COLUMNS = 100
_NAMES = {FORWARD: "forward", BACKWARD: "backward", WEIGHTS: "weights' gradients"}


class Timeline(NamedTuple):
    schedule: str
    lanes: list[list[Span]]

    @property
    def end(self) -> float:
        return max(lane[-1].end for lane in self.lanes) or 1.0

    @property
    def idle(self) -> float:
        """The bubble: the share of all ranks' time in which they wait."""
        busy = sum(span.end - span.start for lane in self.lanes for span in lane)
        return max(1 - busy / (self.end * len(self.lanes)), 0)

    @property
    def title(self) -> str:
        count = 1 + max(span.step.microbatch for span in self.lanes[0])
        return (
            f"Predicted timeline of {count} microbatch{'es' * (count > 1)}, by the schedule {self.schedule}: "
            f"ranks are idle for {self.idle:.0%} of it"
        )

    def text(self) -> str:
        lines = [self.title]
        for place, lane in enumerate(self.lanes):
            cells = ["."] * _COLUMNS
            for (kind, microbatch, _), start, end in lane:
                first, last = (round(time / self.end * _COLUMNS) for time in (start, end))
                cells[first:last] = (kind.lower() if microbatch % 2 else kind) * (last - first)
            lines.append(f"pp {place:>{len(str(len(self.lanes) - 1))}} |{''.join(cells)}|")
        legend = ", ".join(f"{kind} {name}" for kind, name in _NAMES.items())
        return "\n".join([*lines, f"{legend}, . idle. Odd microbatches are in lower case."])

    def html(self) -> Markup:
        end = self.end

        def bar(span: Span) -> Markup:
            kind, microbatch, stage = span.step
            style = f"left:{span.start / end:.3%};width:{(span.end - span.start) / end:.3%}"
            title = f"microbatch {microbatch}, stage {stage}: {_NAMES[kind]}"
            is_wide = span.end - span.start > end / 80
            return tag("i", microbatch if is_wide else "", class_=f"step {kind}", style=style, title=title)

        lanes = [
            tag("div", tag("small", f"pp {place}"), tag("div", *map(bar, lane)), class_="lane")
            for place, lane in enumerate(self.lanes)
        ]
        legend = [tag("small", name, class_=f"key {kind}") for kind, name in _NAMES.items()]
        return tag("figure", tag("figcaption", self.title, *legend), *lanes)
