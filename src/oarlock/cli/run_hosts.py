"""Where the launchers of a job meet: the store on the address given, and the admission of those with the secret.

The first host posts a challenge, each of the others answers it, and the first posts whom it admitted, all signed.
Fresh random numbers in each keep an earlier job's entries from being of use.
"""

import os
import secrets

import torch.distributed as dist

from oarlock._util import net, secret, waits
from oarlock.cli.run_command import UsageError
from oarlock.errors import CommError

_ANSWERS, _REFUSED, _ADMITTED = "oarlock/answers", "oarlock/refused", "oarlock/admitted"
_WAIT_AFTER_REFUSAL = 20.0  # seconds for the right host to come, once one with another secret has claimed its place


def serve(host: str, port: int, fix: str) -> dist.TCPStore:
    """Serve a store on that address alone. The agent finds and shares it, where its own would listen everywhere."""
    try:
        listener = net.listen(net.resolve(host), port)
    except (OSError, OverflowError, UnicodeError) as error:
        raise UsageError(f"cannot listen on port {port} of {host} ({error}). {fix}") from None
    address, bound = listener.getsockname()[:2]
    return net.serve_store(address, bound, listener)


def challenge(store: dist.Store, hosts: int) -> str:
    nonce = secrets.token_hex(16)
    store.set(secret.LAUNCHERS_ENTRY, secret.Key().sign("challenge", [nonce, hosts]))
    return nonce


def meet(store: dist.Store, host: int, hosts: int, timeout: float) -> None:
    """Return once every host has proved the secret, with the first host's PYTHONHASHSEED set for the ranks."""
    if host == 0:
        _admit_others(store, hosts, timeout)
    else:
        os.environ["PYTHONHASHSEED"] = _seek_admission(store, host, hosts, timeout)


def _admit_others(store: dist.Store, hosts: int, timeout: float) -> None:
    key, nonce = secret.Key(), challenge(store, hosts)
    admitted: dict[int, str] = {}
    refused: dict[int, float] = {}
    missing = list(range(1, hosts))

    def awaited() -> str:
        return f"the launcher{'s' * (len(missing) > 1)} with --node-rank {', '.join(map(str, missing))}"

    for waited in waits.attempts(f"the first host{_place(store)}", awaited, timeout):
        for line in store.get(_ANSWERS).splitlines() if store.check([_ANSWERS]) else ():
            if answer := key.verify(f"answer {nonce}", line):
                admitted.setdefault(*answer)
        if not (missing := [host for host in missing if host not in admitted]):
            store.set(_ADMITTED, key.sign(f"admitted {nonce}", [[*admitted.values()], os.environ["PYTHONHASHSEED"]]))
            return
        for host in [host for host in missing if store.check([f"{_REFUSED}/{host}"])]:
            if host not in refused:
                refused[host] = waited
                waits.say(f"refused a launcher that claims --node-rank {host} with another secret.")
            if waited > refused[host] + _WAIT_AFTER_REFUSAL:
                raise CommError(f"the host with --node-rank {host} holds another secret. {secret.SHARE_IT}")
    raise CommError(f"the first host{_place(store)} timed out after {timeout:g} s waiting for {awaited()}.")


def _seek_admission(store: dist.Store, host: int, hosts: int, timeout: float) -> str:
    key, own = secret.Key(), secrets.token_hex(16)

    def read(name: str, purpose: str, awaited: str) -> list:
        for _ in waits.attempts(f"host {host}", lambda: awaited, timeout):
            if store.check([name]):
                if value := key.verify(purpose, store.get(name)):
                    return value
                store.add(f"{_REFUSED}/{host}", 1)
                raise CommError(f"this host was refused, since the first holds another secret. {secret.SHARE_IT}")
        raise CommError(f"timed out after {timeout:g} s waiting for {awaited}.")

    nonce, expected = read(secret.LAUNCHERS_ENTRY, "challenge", "`oarlock run` on the first host")
    if expected != hosts:
        raise CommError(f"--nnodes is {hosts} here, and {expected} on the first host. Give every host the same.")
    store.append(_ANSWERS, f"\n{key.sign(f'answer {nonce}', [host, own])}\n")  # type: ignore[attr-defined]
    admitted, seed = read(_ADMITTED, f"admitted {nonce}", "the first host to admit all the others")
    if own not in admitted:
        raise CommError(f"another host has --node-rank {host} in this job. Give each its own.")
    return seed


def _place(store: dist.Store) -> str:
    """Worth saying, since a host's own name often resolves to a loopback address that no other host can reach."""
    return f", which listens on {store.host}:{store.port}," if isinstance(store, dist.TCPStore) else ""


def connect(master: str, port: int, host: int, timeout: float) -> dist.TCPStore:
    net.await_port(f"host {host}", "the first host", master, port, "--master-addr and --master-port", timeout)
    return net.connect_store(master, port, timeout)
