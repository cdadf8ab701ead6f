"""Collectives on two hosts of two ranks: oarlock against flat Gloo, in time and in bytes between the hosts."""

import torch
import torch.distributed as dist
from hosts import cable_bytes, on_two_hosts
from timing import in_turns, say

import oarlock as ol

ROUNDS = 9
RANKS = 4
CASES = [("all-reduce", 4 << 10), ("all-reduce", 256 << 10), ("all-reduce", 16 << 20)]
CASES += [("all-gather", 16 << 20), ("reduce-scatter", 16 << 20)]


def call_of(module, name, whole):
    pieces, own = list(whole.chunk(RANKS)), whole.new_ones(len(whole) // RANKS)
    return {
        "all-reduce": lambda: module.all_reduce(whole),
        "all-gather": lambda: module.all_gather(pieces, own),
        "reduce-scatter": lambda: module.reduce_scatter(own, pieces),
    }[name]


def megabytes_between_hosts(call):
    ol.barrier()
    before = cable_bytes()
    ol.barrier()
    call()
    ol.barrier()
    return (cable_bytes() - before) / 2**20


def main():
    on_two_hosts(RANKS // 2)
    ol.all_reduce(total := torch.ones(1 << 22))
    assert (total == RANKS).all()
    dist.init_process_group("gloo")
    say(f"{'':26}oarlock ms    Gloo ms  speed-up   oarlock MB  Gloo MB")
    for name, size in CASES:
        calls = {module: call_of(module, name, torch.zeros(size // 4)) for module in (ol, dist)}
        seconds = in_turns(calls, ROUNDS, calls=3 if size >> 20 else 20)
        ours, theirs = map(megabytes_between_hosts, calls.values())
        say(
            f"{name:15}{size >> 10:6} KB{seconds[ol] * 1e3:12.2f}{seconds[dist] * 1e3:11.2f}"
            f"{seconds[dist] / seconds[ol]:9.2f}x{ours:13.2f}{theirs:9.2f}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
