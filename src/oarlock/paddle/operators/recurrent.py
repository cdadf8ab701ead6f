"""LSTM, GRU and plain recurrent layers."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.paddle.interpreter.values import Run, Tensors
from oarlock.paddle.table import op

# All layers over all steps, and one step of one layer.
_FUNCTIONS: dict[str, tuple[Any, Any]] = {
    "LSTM": (torch.lstm, torch.lstm_cell),
    "GRU": (torch.gru, torch.gru_cell),
    "RNN_TANH": (torch.rnn_tanh, torch.rnn_tanh_cell),
    "RNN_RELU": (torch.rnn_relu, torch.rnn_relu_cell),
}


def _scan(
    cell: Callable[..., Any], x: Tensor, state: Tensors, weights: Tensors, active: Tensor, backwards: bool
) -> tuple[Tensor, Tensors]:
    """One direction of one layer. A sequence that has ended keeps its state, and gives zeros."""
    outputs = []
    for step in range(x.shape[0])[:: -1 if backwards else 1]:
        new = cell(x[step], state, *weights) if len(state) == 2 else [cell(x[step], state[0], *weights)]
        state = [torch.where(active[step], after, before) for after, before in zip(new, state, strict=True)]
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs).masked_fill(~active, 0), state


@op(
    "rnn(Input, PreState, WeightList, SequenceLength) -> Out, DropoutState, State",
    ignores="4 input_size hidden_size seed",
)
def recurrent(
    x: Tensor,
    state: Tensors,
    weights: Tensors,
    lengths: Tensor | None = None,
    *,
    mode: Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"],
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0.0,
    is_test: bool = False,
    run: Run,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Time-major. Paddle lists all the pairs of matrices before all the pairs of biases."""
    (whole, cell), half = _FUNCTIONS[mode], len(weights) // 2
    by_layer = [weights[start + part] for start in range(0, half, 2) for part in (0, 1, half, half + 1)]
    rate, scratch = dropout_prob if run.training and not is_test else 0.0, x.new_empty(0, dtype=torch.uint8)
    if lengths is None:
        # torch keeps what backward needs only if told that it trains.
        trains = rate > 0 or torch.is_grad_enabled()
        start = state if mode == "LSTM" else state[0]
        out, *last = whole(x, start, by_layer, True, num_layers, rate, trains, is_bidirec, False)
        return out, scratch, last
    # Masks, unlike packed sequences, keep shapes independent of the data, so the model can be exported.
    active = (torch.arange(x.shape[0], device=x.device).unsqueeze(1) < lengths).unsqueeze(2)
    finals: list[Tensors] = []
    for layer in range(num_layers):
        x, halves = F.dropout(x, rate) if layer and rate else x, []
        for backwards in (False, True)[: 1 + is_bidirec]:
            index = len(finals)
            out, final = _scan(cell, x, [part[index] for part in state], by_layer[4 * index :][:4], active, backwards)
            halves.append(out)
            finals.append(final)
        x = torch.cat(halves, 2)
    return x, scratch, [torch.stack(parts) for parts in zip(*finals, strict=True)]
