"""Train DeepFM on a click log, with embeddings in a table that grows as ids arrive.

    python examples/train_ctr.py                                    # on data that it makes
    python examples/train_ctr.py clicks.csv                         # CSV, Criteo's layout, PaddleRec's slots or libsvm
    python examples/train_ctr.py logs/ --label buy --slots user item --shuffle    # a folder of Parquet or text
    python examples/train_ctr.py logs/ --shuffle --trainers 2 --servers 2         # each reads only its share

It trains on the first 80% of the rows, and reports AUC and log-loss on the rest.
"""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from torch import nn

import oarlock as ol
from oarlock import sparse


def compressed(values):
    """Counts span many orders of magnitude, so the model sees their logarithms."""
    return values.sign() * values.abs().log1p()


class DeepFM(nn.Module):
    """A linear model, a factorisation machine and a perceptron, over one row for each id."""

    def __init__(self, table, slots, dense, hidden=64):
        super().__init__()
        self.rows = sparse.EmbeddingBag(table, mode="mean")
        inputs = (slots + dense) * (table.dim - 1) + dense
        self.deep = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 1)).to(ol.device())
        nn.init.zeros_(self.deep[-1].weight)

    def forward(self, batch):
        if batch.weights is None:
            rows = self.rows(batch.ids.unsqueeze(2) if batch.offsets is None else batch.ids, batch.offsets)
        else:
            rows = self.rows(batch.ids, batch.offsets, compressed(batch.weights) / math.log(2))
        # Each number is fed as it is, and as the id of its rounded value.
        dense = compressed(batch.dense)
        if dense.shape[1]:
            buckets = (2 * dense).round().long() + (torch.arange(1, dense.shape[1] + 1) << 40)
            rows = torch.cat([rows, self.rows(buckets.unsqueeze(2))], dim=1)
        rows, dense = rows.to(ol.device()), dense.to(ol.device())  # the table stays in the host's memory
        weights, factors = rows[..., 0], rows[..., 1:]
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1) / 2
        deep = self.deep(torch.cat([factors.flatten(1), dense / 10], dim=1)).squeeze(1)
        return weights.sum(1) + pairs / rows.shape[1] + deep


def make_log(path, rows=50_000):
    """Clicks that depend on who saw which advert where."""
    generator = np.random.default_rng(0)
    ids = [generator.zipf(1.2, rows) % size for size in (5000, 1000, 20)]
    logits = sum(generator.normal(0, 0.8, 5000)[column] for column in ids) - 1
    labels = generator.random(rows) < 1 / (1 + np.exp(-logits))
    np.savetxt(path, np.stack([labels, *ids], axis=1), "%d,u%d,a%d,s%d", header="label,user,advert,site", comments="")
    return path


def auc(labels, scores):
    """The chance that a click scores above a miss, with ties as a half."""
    misses, clicks = scores[labels == 0].sort().values, scores[labels == 1]
    below = torch.searchsorted(misses, clicks) + torch.searchsorted(misses, clicks, right=True)
    return below.sum().item() / (2 * len(misses) * len(clicks)) if len(misses) and len(clicks) else math.nan


def train(model, log, rows, options):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    steps = options.epochs * math.ceil(rows / options.batch_size)
    schedule = torch.optim.lr_scheduler.LinearLR(model.rows.table.optimizer, 1.0, 0.0, steps)
    order = {"shuffle": options.shuffle, "streams": options.streams, "epochs": options.epochs}
    batches = log.batches(options.batch_size, stop=rows, **order)
    if ol.rank() == 0 and ol.world_size() > 1 and not (options.shuffle or options.streams):
        print("Every trainer reads all rows. With --shuffle or --streams, each reads its share.", file=sys.stderr)
    for batch in track(batches, "Training", steps, console=Console(stderr=True), disable=ol.rank() > 0):
        # The table averages the trainers' gradients. This makes that the sum over samples, however they are split.
        labels = batch.labels.to(ol.device())
        loss = F.binary_cross_entropy_with_logits(model(batch), labels, reduction="sum") * ol.world_size()
        optimizer.zero_grad()
        loss.backward()
        if ol.world_size() > 1:
            for parameter in model.deep.parameters():
                ol.all_reduce(parameter.grad, ol.ReduceOp.AVG)
        optimizer.step()  # also steps the table, by its own optimizer
        schedule.step()


@torch.no_grad()
def evaluate(model, log, start):
    """The labels and logits of the rows from `start`, gathered from every trainer."""
    model.eval()
    results, position = torch.zeros(len(log) - start, 2), 0
    for batch in log.batches(4096, start, streams=ol.world_size()):
        first = position + math.ceil(batch.total * ol.rank() / ol.world_size())
        results[first : first + len(batch.labels)] = torch.stack([batch.labels, model(batch).cpu()], dim=1)
        position += batch.total
    ol.all_reduce(results)
    return results.unbind(1)


def positive(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", metavar="FILE", help="a click log: Parquet or text, a folder or a glob")
    parser.add_argument("--trainers", type=positive, default=1, help="processes that train")
    parser.add_argument("--servers", type=int, default=0, help="processes that only hold the table")
    parser.add_argument("--asynchronous", action="store_true", help="do not wait for pushes")
    parser.add_argument("--epochs", type=positive, default=2)
    parser.add_argument("--batch-size", type=positive, default=256, help="over all trainers")
    parser.add_argument("--dim", type=positive, default=8, help="factors an id")
    parser.add_argument("--lr", type=float, help="the table's learning rate (default: by the number of fields)")
    parser.add_argument("--label", metavar="COLUMN", help="the column that holds 0 or 1, if it cannot be told")
    parser.add_argument("--slots", nargs="+", metavar="COLUMN", help="columns that hold categories (default: the rest)")
    parser.add_argument("--lists", nargs="+", metavar="COLUMN", help="slots whose cells hold many values, as in a|b")
    parser.add_argument("--typed", nargs="+", metavar="COLUMN", help="slots whose text is booleans or times")
    parser.add_argument("--shuffle", action="store_true", help="the training rows, anew in each epoch")
    parser.add_argument("--streams", type=positive, help="runs of the log, which the trainers read side by side")
    parser.add_argument("--names", nargs="+", metavar="NAME", help="the columns' names, for a file without a header")
    parser.add_argument("--decimal", choices=[".", ","], help="the mark before decimals, if it cannot be told")
    parser.add_argument("--dense", nargs="+", metavar="COLUMN", help="columns that hold numbers, not categories")
    parser.add_argument("--layout", choices=["columns", "slot:id", "id:slot", "libsvm"], help="if it cannot be told")
    parser.add_argument("--skip-bad-lines", action="store_true")
    options = parser.parse_args()
    if options.servers < 0:
        parser.error("--servers must be 0 or more")
    return options


def open_log(path, options):
    passed = ("dense", "slots", "lists", "typed", "names", "decimal", "layout", "skip_bad_lines")
    settings = {name: getattr(options, name) for name in passed}
    try:
        return sparse.ClickLog(path, label=options.label, **settings)
    except sparse.ClickLogError as error:
        if error.only_label is None:
            raise
        return sparse.ClickLog(path, label=error.only_label, **settings)  # it is first, as this program asks


def main(options, folder):
    torch.set_num_threads(1)  # steps this small lose more to waking threads than they gain
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    servers = None
    if ranks > 1 or options.servers:
        servers = sparse.start_servers(options.servers, synchronous=not options.asynchronous)  # servers stay in here
    paths = options.files or [make_log(Path(folder, "clicks.csv"))]
    log = open_log(paths if len(paths) > 1 else paths[0], options)
    rows, fields = len(log) * 4 // 5, len(log.slots) + len(log.dense)
    if not (rows and fields):
        sys.exit(f"{log.path} has {len(log)} rows and {fields} fields beside the label, too few to train and test on.")

    # All fields move the logit at once, so the more there are, the smaller each one's step. The first sum keeps an id
    # that is seen once from being learnt by heart.
    optimizer = sparse.Adagrad(lr=options.lr or 0.6 / math.sqrt(fields), initial_accumulator_value=2.0)
    table = sparse.Table(1 + options.dim, optimizer, servers=servers)
    torch.manual_seed(0)
    model = DeepFM(table, len(log.slots), len(log.dense))
    train(model, log, rows, options)
    labels, logits = evaluate(model, log, rows)
    if ol.rank() == 0:
        skipped = f", and skipped {log.skipped:,} bad lines" if options.skip_bad_lines else ""
        print(f"Trained on {rows:,} rows with {len(table):,} ids, tested on {len(labels):,}{skipped}.")
        logloss = F.binary_cross_entropy_with_logits(logits, labels)
        print(f"auc={auc(labels, logits.contiguous()):.4f} logloss={logloss:.4f} rows={len(log)}")


if __name__ == "__main__":
    options = parse_options()
    if options.trainers + options.servers > 1 and "RANK" not in os.environ:
        # The same as: oarlock run -n RANKS examples/train_ctr.py FILE --servers N
        launch = ["-c", "from oarlock.cli import main; main()", "run", "-n", str(options.trainers + options.servers)]
        os.execv(sys.executable, [sys.executable, *launch, *sys.argv])
    try:
        with tempfile.TemporaryDirectory() as folder:
            main(options, folder)
    except (sparse.ClickLogError, sparse.TableError) as error:
        sys.exit(f"error: {error}")
