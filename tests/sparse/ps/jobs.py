"""An RPC job whose first workers train, and whose others may be killed."""

import os
import signal
import threading

import torch

from oarlock import rpc, sparse
from tests.pool import Pool


def join(trainers):
    """Pickled by name, so a worker has finished importing before a call can arrive."""
    rank = int(os.environ["RANK"])
    assert sparse.Servers
    rpc.init_rpc(f"t{rank}" if rank < trainers else f"s{rank - trainers}")


class Job(Pool):
    def __init__(self, trainers, servers):
        super().__init__(trainers + servers)
        self.run(join, (trainers,))
        self._trainers, self._unused = [f"t{n}" for n in range(trainers)], [f"s{n}" for n in range(servers)]

    def fresh(self, count=1):
        """Servers that no test has had, each of which may be killed."""
        return [self._unused.pop() for _ in range(count)]

    def train(self, function, names, trainers=None, **options):
        """What `function(servers, index of the trainer)` returns on each trainer."""
        own, everyone = self._trainers[:trainers], self._pipes

        def work():
            return function(sparse.Servers(names, own, **options), rpc.get_worker_info().rank)

        self._pipes = everyone[: len(own)]
        try:
            return self.run(work, timeout=120)
        finally:
            self._pipes = everyone


def kills(count):
    """Marks a test that takes so many fresh servers from the `job` fixture."""

    def mark(test):
        test.victims = count
        return test

    return mark


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def is_gone(name):
    try:
        return not rpc.rpc_sync(name, os.getpid)
    except rpc.WorkerLostError:
        return True


def meeting(servers):
    """A barrier of the trainers."""
    table = sparse.Table(1, servers=sparse.Servers(servers.trainers[0], servers.trainers))
    return lambda: table.assign([0], torch.zeros(1, 1))


def kill(name, after=0.0):
    timer = threading.Timer(after, os.kill, (rpc.rpc_sync(name, os.getpid), signal.SIGKILL))
    timer.start()
    return timer
