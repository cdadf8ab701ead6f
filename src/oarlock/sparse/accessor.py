"""The settings of a table that counts shows and clicks, admits and evicts as Paddle's CtrCommonAccessor does."""

import dataclasses
import math
import numbers

import numpy as np

from oarlock.sparse.errors import TableError
from oarlock.sparse.optimizers import check_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class CtrAccessor:
    """Column 0 of a row (Paddle's embed_w) trains from the first push; the others (embedx) once it is admitted.

    Names and defaults are Paddle's. With `paddle_rules` the table's optimizer follows Paddle's formula of the same
    kind, and without it torch's. `max_rows` and `max_bytes` cap the whole table.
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
        return (show - click) * np.float32(self.nonclk_coeff) + click * np.float32(self.click_coeff)
