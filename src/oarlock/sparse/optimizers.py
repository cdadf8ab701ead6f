"""The optimizers that a table applies when gradients are pushed. Names and defaults are those of `torch.optim`."""

import math
import numbers
from typing import Any, ClassVar, NamedTuple

import torch

from oarlock.sparse.errors import TableError

Columns = list[tuple[str, int, float]]  # name, width, initial value


class Constants(NamedTuple):
    """The scalars of one step. Each rule reads those that it needs."""

    lr: float
    eps: float = 0.0  # in FTRL, beta; in Paddle's Adagrad rules, the initial sum
    rate1: float = 0.0  # 1 - beta
    rate2: float = 0.0
    l1: float = 0.0
    l2: float = 0.0  # in Adagrad, the weight decay


def check_number(owner: str, name: str, value: Any, least: float = 0.0, under: float = math.inf) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or not least <= float(value) < under:
        wanted = f"from {least:g} to under {under:g}" if under < math.inf else f"that is finite and {least:g} or more"
        raise TableError(f"{owner}: {name} is {value!r}. Give a number {wanted}.")
    return float(value)


class Optimizer(torch.optim.Optimizer):
    """Set `lr` at any time, or hand this to one of torch's schedulers. There is no need to call `step`."""

    rule: ClassVar[str]  # a key of `engine.rules.RULES`
    paddle_rule: ClassVar[str]

    def __init__(self, **settings: Any) -> None:
        # Schedulers need only these two. torch's own __init__ would import its compiler, which takes seconds.
        self.defaults = settings
        self.param_groups = [{"params": [], **settings}]
        self.settings()

    @property
    def lr(self) -> float:
        """The learning rate of the next push."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        self.param_groups[0]["lr"] = check_number(type(self).__name__, "lr", value)

    def settings(self) -> dict[str, Any]:
        """The current hyperparameters, validated, in JSON's types."""
        owner, values = type(self).__name__, {name: self.param_groups[0][name] for name in self.defaults}
        for name, value in values.items():
            if name == "betas":
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise TableError(f"{owner}: betas is {value!r}. Give two numbers, such as (0.9, 0.999).")
                values[name] = [check_number(owner, "a beta", beta, under=1) for beta in value]
            else:
                values[name] = bool(value) if name == "lazy" else check_number(owner, name, value)
        return values

    def columns(self, width: int, paddle: bool) -> Columns:
        """The state columns of `width` weights, under Paddle's rule if `paddle`."""
        return []

    def constants(self, step: int, paddle: bool) -> Constants:
        """The scalar arguments of the rule for a step, counted from 1."""
        return Constants(self.lr)

    def step(self, closure: Any = None) -> Any:
        """Does nothing: a push is the step."""
        return closure() if closure else None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing: no gradient is kept."""

    def state_dict(self) -> dict[str, Any]:
        """The settings. Each row's state is saved with its table."""
        return {"state": {}, "param_groups": [dict(self.param_groups[0])]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.param_groups[0].update(state_dict["param_groups"][0])

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from before a setting existed gets its default.
        self.defaults = type(self)().defaults | state["defaults"]
        self.param_groups = [self.defaults | state["param_groups"][0]]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{n}={self.param_groups[0][n]!r}' for n in self.defaults)})"


class SGD(Optimizer):
    """As `torch.optim.SGD`, without momentum or weight decay. Every trainer gives its `Table` the same settings.

    Args:
        lr: The learning rate.
    """

    rule = paddle_rule = "sgd"

    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__(lr=lr)


class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`. Every trainer gives its `Table` the same settings.

    Args:
        lr: The learning rate.
        lr_decay: Step n uses `lr / (1 + (n - 1) * lr_decay)`.
        weight_decay: This times a weight is added to its gradient. Only pushed rows decay.
        initial_accumulator_value: A new row's sum of squared gradients.
        eps: Added to the denominator.
    """

    rule, paddle_rule = "adagrad", "paddle_adagrad"

    def __init__(
        self,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        *,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )

    def columns(self, width: int, paddle: bool) -> Columns:
        """The accumulator of each of `width` weights. Under `paddle`'s rule it starts at 0."""
        return [("sum", width, 0.0 if paddle else self.param_groups[0]["initial_accumulator_value"])]

    def constants(self, step: int, paddle: bool) -> Constants:
        """The decayed learning rate at `step`, eps and the weight decay, with or without `paddle`'s rule."""
        group = self.param_groups[0]
        return Constants(self.lr / (1 + (step - 1) * group["lr_decay"]), group["eps"], l2=group["weight_decay"])


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator a row, of the mean squared gradient, as FBGEMM's. It halves the memory.

    Every trainer gives its `Table` the same settings.

    Args:
        lr, lr_decay, weight_decay, initial_accumulator_value, eps: As for `Adagrad`.
    """

    rule, paddle_rule = "rowwise", "paddle_rowwise"

    def columns(self, width: int, paddle: bool) -> Columns:
        """One accumulator for any `width`. Under `paddle`'s rule it starts at 0."""
        return super().columns(1, paddle)


class Adam(Optimizer):
    """As `torch.optim.SparseAdam`. Every trainer gives its `Table` the same settings.

    Args:
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        lazy: Whether only pushed rows move. If false, every row moves at every step, as in `torch.optim.Adam`.
    """

    rule, paddle_rule = "adam", "paddle_adam"

    def __init__(
        self, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, *, lazy: bool = True
    ) -> None:
        super().__init__(lr=lr, betas=betas, eps=eps, lazy=lazy)

    def columns(self, width: int, paddle: bool) -> Columns:
        """Two moments for each of `width` weights. `paddle`'s rule also keeps each row's powers of the betas."""
        beta1, beta2 = self.param_groups[0]["betas"]
        powers = [("beta1_pow", 1, beta1), ("beta2_pow", 1, beta2)] if paddle else []
        return [("exp_avg", width, 0.0), ("exp_avg_sq", width, 0.0), *powers]

    def constants(self, step: int, paddle: bool) -> Constants:
        """lr, eps and each 1 - beta at `step`. Under `paddle`'s rule the kernel corrects the bias, row by row."""
        group = self.param_groups[0]
        lr, eps, (beta1, beta2) = self.lr, group["eps"], group["betas"]
        if not paddle:
            correction = math.sqrt(1 - beta2**step)
            lr *= correction / (1 - beta1**step)
            # SparseAdam adds eps before it corrects the bias, and Adam after.
            eps *= 1 if group["lazy"] else correction
        return Constants(lr, eps, 1 - beta1, 1 - beta2)


class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan and others, 2013), whose L1 penalty makes weights exactly zero.

    Only pushed rows move. By default it steps as Adagrad does. Every trainer gives its `Table` the same settings.

    Args:
        lr: The paper's alpha. While it is 0, a push changes no weight.
        l1: A weight is zero while the size of its linear term is at most this.
        l2: The paper's L2 strength, which is twice Paddle's and TensorFlow's.
        beta: Added to the root of the sum of squared gradients.
        initial_accumulator_value: A new row's sum of squared gradients.

    >>> table = ol.sparse.Table(2, ol.sparse.Ftrl(lr=0.5, l1=1), initial_range=0)
    >>> table.push([7], torch.tensor([[0.5, -2.0]]))
    >>> table.pull(7).tolist()
    [0.0, 0.25]
    """

    rule = paddle_rule = "ftrl"

    def __init__(
        self,
        lr: float = 1e-2,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(lr=lr, l1=l1, l2=l2, beta=beta, initial_accumulator_value=initial_accumulator_value)

    def columns(self, width: int, paddle: bool) -> Columns:
        """The paper's n and z for each of `width` weights, with or without `paddle`'s rules."""
        return [("sum", width, self.param_groups[0]["initial_accumulator_value"]), ("linear", width, 0.0)]

    def constants(self, step: int, paddle: bool) -> Constants:
        """lr, beta and the penalties, which depend on neither `step` nor `paddle`."""
        group = self.param_groups[0]
        return Constants(self.lr, group["beta"], l1=group["l1"], l2=group["l2"])


OPTIMIZERS: dict[str, Any] = {kind.__name__: kind for kind in (SGD, Adagrad, RowwiseAdagrad, Adam, Ftrl)}
