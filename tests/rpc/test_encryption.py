"""The protocol between hosts against another implementation of Noise, and its records under any fragmentation."""

import contextlib
import random
import socket
import types

import pytest
from noise.connection import NoiseConnection

from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.transport import link, noise, tcp
from oarlock.rpc.transport.pool import Pool

KEY = bytes(range(32))


def theirs(is_initiator):
    other = NoiseConnection.from_name(noise.NAME)
    other.set_as_initiator() if is_initiator else other.set_as_responder()
    other.set_psks(KEY)
    other.set_prologue(b"prologue")
    other.start_handshake()
    return other


@pytest.mark.parametrize("is_initiator", [True, False])
def test_it_speaks_with_another_implementation(is_initiator):
    ours, other = noise.Handshake(KEY, b"prologue", is_initiator), theirs(not is_initiator)
    for writes in (is_initiator, not is_initiator):
        if writes:
            assert other.read_message(ours.write(b"ours")) == b"ours"
        else:
            assert ours.read(bytes(other.write_message(b"theirs"))) == b"theirs"
    sealer, opener = ours.split()
    for text in (b"", b"one", bytes(noise.MAX_MESSAGE - noise.TAG)):
        assert other.decrypt(sealer.seal(text)) == text
        opener.open_into(other.encrypt(text), plain := memoryview(bytearray(len(text))))
        assert plain == text


def test_another_key_or_prologue_and_any_damage_are_refused():
    greeting = noise.Handshake(KEY, b"a", True).write()
    damaged = [greeting[:i] + bytes([greeting[i] ^ 1]) + greeting[i + 1 :] for i in range(len(greeting))]
    cases = [(KEY, b"a", each) for each in damaged + [greeting[:i] for i in range(len(greeting))]]
    for key, prologue, message in [(bytes(32), b"a", greeting), (KEY, b"b", greeting), *cases]:
        with pytest.raises(PermissionError):
            noise.Handshake(key, prologue, False).read(message)
    assert noise.Handshake(KEY, b"a", False).read(greeting) == b""


def test_messages_of_any_sizes_arrive_whole_however_the_stream_is_cut():
    rng, got, want = random.Random(0), [], []
    edges = [0, 1, 100, tcp.SMALL, tcp._PLAIN - link.HEADER.size, tcp._PLAIN, 4 * tcp._PLAIN, tcp._RECEIVE_BUFFER]

    def content():
        return rng.randbytes(max(rng.choice(edges) + rng.randint(-1, 1), 0))

    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(contextlib.closing(Pool(1)))
        (near, tap), (spout, far) = ([stack.enter_context(end) for end in socket.socketpair()] for _ in range(2))
        sender, receiver = (
            stack.enter_context(contextlib.closing(tcp.TcpLink(WorkerInfo("w", 0), 1 << 30, pool, end, ciphers)))
            for end, ciphers in ((near, (noise.Cipher(KEY), None)), (far, (None, noise.Cipher(KEY))))
        )
        receiver.handler = types.SimpleNamespace(on_message=lambda _, m: got.append([*map(bytes, [*m.parts, m.body])]))
        for _ in range(60):
            want.append([content() for _ in range(rng.randint(1, 4))])
            sender.send(link.CALL, body=want[-1][-1], parts=list(map(memoryview, want[-1][:-1])))
        tap.settimeout(5)
        while len(got) < len(want):
            sender._on_writable()
            spout.sendall(tap.recv(rng.choice([1, 2, 17, 5000, 70_000])))
            receiver._on_readable()
    assert got == want
