"""Choose output sequences: a CRF's best path, a beam's history, and samples."""

import torch
from torch import Tensor

from oarlock.paddle.interpreter.values import Run, number
from oarlock.paddle.table import op


@op("viterbi_decode(Input, Transition, Length) -> Scores, Path")
def viterbi(
    emissions: Tensor, transitions: Tensor, lengths: Tensor, *, include_bos_eos_tag: bool = True
) -> tuple[Tensor, Tensor]:
    """The last row of `transitions` scores a first tag, and the row before it a last tag."""
    steps, tags = number(lengths.max()), torch.arange(emissions.shape[2], device=emissions.device)
    scores, history = emissions[:, 0] + (transitions[-1] if include_bos_eos_tag else 0), []
    for step in range(1, steps):
        best, previous = (scores.unsqueeze(2) + transitions).max(1)
        running = (lengths > step).unsqueeze(1)
        scores = torch.where(running, best + emissions[:, step], scores)
        history.append(torch.where(running, previous, tags))
    score, last = (scores + (transitions[-2] if include_bos_eos_tag else 0)).max(1, keepdim=True)
    path = [last]
    for previous in reversed(history):
        path.append(previous.gather(1, path[-1]))
    return score[:, 0], torch.cat(path[::-1], 1) * (torch.arange(steps, device=lengths.device) < lengths.unsqueeze(1))


@op("gather_tree(Ids, Parents)")
def gather_tree(ids: Tensor, parents: Tensor) -> Tensor:
    beams, rows = torch.arange(ids.shape[2], device=ids.device).expand(ids.shape[1:]), []
    for step in reversed(range(ids.shape[0])):
        rows.append(ids[step].gather(1, beams))
        beams = parents[step].gather(1, beams).long()
    return torch.stack(rows[::-1])


@op("multinomial(X, num_samples)")
def multinomial(weights: Tensor, num_samples: int = 1, *, replacement: bool = False, run: Run) -> Tensor:
    return torch.multinomial(weights, num_samples, replacement)


@op("bernoulli")
def bernoulli(probabilities: Tensor, *, run: Run) -> Tensor:
    return torch.bernoulli(probabilities)
