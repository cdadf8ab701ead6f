"""RPC beyond a plain call: replies that come later, nested calls, timeouts and errors."""

import copy
import functools
import os
import threading
import time

import torch
from torch.distributed import rpc
from torch.futures import Future

BATCH = 12
lock, waiting = threading.Lock(), []


class Refusal(Exception):
    pass


def refuse():
    raise Refusal("no")


@rpc.functions.async_execution
def chained(to, x):
    return rpc.rpc_async(to, torch.add, args=(x, 1)).then(lambda done: done.wait() * 2)


class Batcher:
    @staticmethod
    @rpc.functions.async_execution
    def total(x):
        future = Future()
        with lock:
            waiting.append((x, future))
            if len(waiting) == BATCH:
                for _, each in waiting:
                    each.set_result(torch.stack([x for x, _ in waiting]).sum())
        return future


def countdown(n):
    me = rpc.get_worker_info()
    return [me.name] + (rpc.rpc_sync(1 - me.id, countdown, (n - 1,)) if n else [])


def late():
    time.sleep(0.5)
    rpc.rpc_sync("w0", print, ("after shutdown began",))


def main():
    rank = int(os.environ["RANK"])
    rpc.init_rpc(f"w{rank}", rpc.BackendType.TENSORPIPE, rank, int(os.environ["WORLD_SIZE"]))
    if rank == 0:
        print(rpc.rpc_sync(to="w1", func=chained, args=("w0", torch.ones(2))).tolist())
        futures = [rpc.rpc_async(1, Batcher.total, (torch.tensor(n),)) for n in range(BATCH)]
        print([total.item() for total in torch.futures.wait_all(futures)], futures[0].done())
        print(rpc.rpc_sync("w1", countdown, args=(5,)))
        call = functools.partial(rpc.rpc_sync, rpc.get_worker_info(worker_name="w1"))
        print(call(func=torch.zeros, args=((2, 1),)).tolist(), call(min, (3, 2)))
        half = call(copy.copy, ({"x": [torch.tensor([1.5], dtype=torch.float16, requires_grad=True)]},))["x"][0]
        print(half.dtype == torch.float16, half.requires_grad, half.tolist())
        print(call(rpc.get_worker_info) == rpc.get_worker_info("w1"))
        for options, kind in [
            ({"func": refuse}, RuntimeError),
            ({"func": float, "args": ("x",)}, ValueError),
            ({"func": time.sleep, "args": (1,), "timeout": 0.2}, RuntimeError),
        ]:
            try:
                call(**options)
            except kind:
                print("raised", kind.__name__)
        try:
            rpc.rpc_sync("nobody", min, (1, 2))
        except RuntimeError:
            print("no such worker")
        rpc.rpc_async("w1", late)
    rpc.shutdown()


if __name__ == "__main__":
    main()
