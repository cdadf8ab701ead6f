"""The settings of a table that counts shows and clicks, admits and evicts as Paddle's CtrCommonAccessor does."""

import dataclasses
import math
import numbers

import numpy as np

from oarlock.sparse.errors import TableError
from oarlock.sparse.optimizers import check_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class CtrAccessor:
    """Count shows and clicks, and admit and evict rows. Rules, names and defaults are Paddle's CtrCommonAccessor's.

    Column 0 of a row (Paddle's embed_w) trains from the first push, and the others (embedx) once the row is admitted.
    Every trainer gives its `Table` the same settings.

    Args:
        embedx_threshold: The score at which a row is admitted.
        nonclk_coeff: The score of a show without a click.
        click_coeff: The score of a click.
        show_click_decay_rate: What `Table.shrink` multiplies shows and clicks by.
        delete_threshold: `Table.shrink` evicts rows that score less.
        delete_after_unseen_days: It also evicts rows with no push for more calls of `Table.end_day` than this.
        initial_range: New weights are uniform within plus or minus this.
        initial_g2sum: The initial sum in Paddle's Adagrad rules.
        weight_bounds: `(lowest, highest)`, to which weights are clipped after a push.
        show_scale: Whether Paddle's Adagrad rules divide a gradient by its shows.
        zero_init: Whether column 0 starts at zero.
        paddle_rules: Whether the optimizer follows Paddle's formula of its kind, or else torch's.
        max_rows: A cap on the whole table. A push that passes it evicts the lowest scores, down to 90% of the cap.
        max_bytes: The same cap in bytes.

    Raises:
        TableError: A setting is out of range.

    >>> table = ol.sparse.Table(4, accessor=ol.sparse.CtrAccessor(embedx_threshold=2))
    >>> table.push([7, 8], torch.ones(2, 4), shows=2, clicks=[2, 0])
    >>> table.export()["admitted"].flatten().tolist()
    [1.0, 0.0]
    """

    embedx_threshold: float = 10.0
    nonclk_coeff: float = 0.1
    click_coeff: float = 1.0
    show_click_decay_rate: float = 0.98
    delete_threshold: float = 0.8
    delete_after_unseen_days: float = 30.0
    initial_range: float = 1e-4
    initial_g2sum: float = 3.0
    weight_bounds: tuple[float, float] | None = None
    show_scale: bool = True
    zero_init: bool = True
    paddle_rules: bool = True
    max_rows: int | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is float:
                value = check_number("CtrAccessor", name, value, least=1e-30 if name == "initial_g2sum" else 0)
            elif field.type is bool:
                value = bool(value)
            elif value is None:
                continue
            elif name == "weight_bounds":
                is_pair = isinstance(value, tuple | list) and [isinstance(x, numbers.Real) for x in value] == [True] * 2
                if not (is_pair and -math.inf < value[0] < value[1] < math.inf):
                    raise TableError(f"CtrAccessor: weight_bounds is {value!r}. Give (lowest, highest), or None.")
                value = float(value[0]), float(value[1])
            else:
                value = int(check_number("CtrAccessor", name, value, least=1))
            object.__setattr__(self, name, value)
        if self.show_click_decay_rate > 1:
            raise TableError(f"CtrAccessor: show_click_decay_rate is {self.show_click_decay_rate}. Give 1 or less.")

    def score(self, show: np.ndarray, click: np.ndarray) -> np.ndarray:
        """The score of rows with these `show` and `click` counts, which decides admission and eviction."""
        return (show - click) * np.float32(self.nonclk_coeff) + click * np.float32(self.click_coeff)
