"""The update operators of training programs. A sparse gradient comes from an embedding, and names the rows it used."""

from typing import Literal

from torch import Tensor

from oarlock.errors import UnsupportedError
from oarlock.paddle.table import op

_ADAM = (
    "(Param, Grad, LearningRate, Moment1, Moment2, Beta1Pow, Beta2Pow, beta1=Beta1Tensor|beta1,"
    " beta2=Beta2Tensor|beta2, epsilon=EpsilonTensor|epsilon)"
    " -> ParamOut, Moment1Out, Moment2Out, Beta1PowOut, Beta2PowOut"
)


@op("merge_selected_rows", pir=None)
def merge_rows(x: Tensor) -> Tensor:
    return x.coalesce() if x.is_sparse else x


@op("get_tensor_from_selected_rows", pir=None)
def stored_rows(x: Tensor) -> Tensor:
    return x.coalesce().values() if x.is_sparse else x


@op("sgd(Param, Grad, LearningRate) -> ParamOut", pir=None)
def sgd(weight: Tensor, gradient: Tensor, rate: Tensor) -> Tensor:
    return weight - rate.reshape(()) * gradient.to_dense()


@op("momentum(Param, Grad, Velocity, LearningRate) -> ParamOut, VelocityOut", pir=None)
def momentum(
    weight: Tensor,
    gradient: Tensor,
    velocity: Tensor,
    rate: Tensor,
    *,
    mu: float,
    use_nesterov: bool = False,
    regularization_method: Literal["", "l2_decay"] = "",
    regularization_coeff: float = 0.0,
    rescale_grad: Literal[1] = 1,
) -> tuple[Tensor, Tensor]:
    gradient = gradient.to_dense() + (regularization_coeff * weight if regularization_method else 0)
    velocity = mu * velocity + gradient
    return sgd(weight, gradient + mu * velocity if use_nesterov else velocity, rate), velocity


@op("adagrad(Param, Grad, Moment, LearningRate) -> ParamOut, MomentOut", pir=None)
def adagrad(
    weight: Tensor, gradient: Tensor, squares: Tensor, rate: Tensor, *, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor]:
    gradient = gradient.to_dense()
    squares = squares + gradient.square()
    return sgd(weight, gradient / (squares.sqrt() + epsilon), rate), squares


@op(
    "rmsprop(Param, Grad, LearningRate, MeanSquare, MeanGrad, Moment)"
    " -> ParamOut, MeanSquareOut, MeanGradOut, MomentOut",
    pir=None,
)
def rmsprop(
    weight: Tensor,
    gradient: Tensor,
    rate: Tensor,
    squares: Tensor,
    mean: Tensor,
    velocity: Tensor,
    *,
    epsilon: float = 1e-10,
    decay: float = 0.9,
    momentum: float = 0.0,
    centered: bool = False,
) -> tuple[Tensor, ...]:
    gradient = gradient.to_dense()
    squares = squares.lerp(gradient.square(), 1 - decay)
    mean = mean.lerp(gradient, 1 - decay) if centered else mean
    spread = squares - mean.square() if centered else squares
    velocity = momentum * velocity + rate.reshape(()) * gradient / (spread + epsilon).sqrt()
    return weight - velocity, squares, mean, velocity


@op(f"adam adamw{_ADAM}", pir=None, ignores="min_row_size_to_use_multithread")
def adam(
    weight: Tensor,
    gradient: Tensor,
    rate: Tensor,
    first: Tensor,
    second: Tensor,
    power1: Tensor,
    power2: Tensor,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    lazy_mode: bool = False,
    with_decay: bool = False,
    coeff: float = 0.0,
    lr_ratio: Literal[1] = 1,
    use_global_beta_pow: Literal[False] = False,
    amsgrad: Literal[False] = False,
) -> tuple[Tensor, ...]:
    if with_decay and gradient.is_sparse:
        raise UnsupportedError("adamw is not translated for a sparse gradient. Train this program with torch.optim.")
    powers = (power1 * beta1, power2 * beta2)
    # For a sparse gradient Paddle advances the powers first, and so corrects the bias for one step too many.
    bias1, bias2 = (1 - power.reshape(()) for power in (powers if gradient.is_sparse else (power1, power2)))
    dense = gradient.to_dense()
    mean, squares = first.lerp(dense, 1 - beta1), second.lerp(dense.square(), 1 - beta2)
    decayed = sgd(weight, coeff * weight, rate) if with_decay else weight
    new = [sgd(decayed, mean / bias1 / ((squares / bias2).sqrt() + epsilon), rate), mean, squares]
    if lazy_mode and gradient.is_sparse:
        rows = gradient.coalesce().indices()[0]
        new = [old.index_copy(0, rows, value[rows]) for old, value in zip((weight, first, second), new, strict=True)]
    return *new, *powers
