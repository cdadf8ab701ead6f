"""Ports for servers that a test starts later."""

import collections
import contextlib
import random
import socket

_RANGE = range(10000, 20000, 2)
"""Below those that the kernel hands out, since a job's other listeners could draw such a port first."""
_claims = collections.deque(maxlen=32)
"""UDP sockets on the latest ports, which keep other runs of the suite from choosing them."""


def free_port():
    """The next port is free too."""
    for port in random.SystemRandom().sample(_RANGE, 100):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            socket.create_server(("127.0.0.1", port + 1)).close()
            claim.bind(("127.0.0.1", port))
            if len(_claims) == _claims.maxlen:
                _claims.popleft().close()
            _claims.append(claim)
            return port
        claim.close()
    raise OSError(f"no free port in {_RANGE}")
