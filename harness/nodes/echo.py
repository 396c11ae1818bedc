"""Telling a silent host from a dead process, without MPI.

MPI hears of a death when a connection closes. A host that loses its power closes none.
"""

import secrets
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from threading import Thread
from typing import NamedTuple

_TOKEN_BYTES = 8
_FIRST_ANSWER_SECONDS = 0.5


class Address(NamedTuple):
    host: str
    port: int
    token: bytes


class Echo:
    """Answers, from a thread, each datagram that has its token."""

    def __init__(self) -> None:
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("", 0))
        port, token = self._socket.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES)
        self.address = Address(socket.gethostname(), port, token)
        Thread(target=self._answer, daemon=True).start()

    def _answer(self) -> None:
        while True:
            with suppress(OSError):
                token, caller = self._socket.recvfrom(_TOKEN_BYTES)
                if token == self.address.token:
                    self._socket.sendto(b"!", caller)


class Caller:
    """Calls the first of some processes that is not dead: the host of a dead one refuses."""

    def __init__(self, address_by_process: Mapping[int, Address]) -> None:
        self._living = dict(address_by_process)
        self.dead_processes: set[int] = set()
        self._socket: socket.socket | None = None
        self._has_heard = False
        self.unanswered_calls = 0

    @property
    def process(self) -> int:
        return next(iter(self._living))

    @property
    def host(self) -> str:
        return self._living[self.process].host

    def await_first_answer(self) -> None:
        """Call until the process answers, or for half a second."""
        deadline = time.monotonic() + _FIRST_ANSWER_SECONDS
        while self._living and not self._has_heard and time.monotonic() < deadline:
            self.call()
            time.sleep(_FIRST_ANSWER_SECONDS / 250)

    def call(self) -> None:
        """It does not wait. Silence before a first answer may be a firewall's, so is ignored."""
        if not self._living:
            return
        try:
            self._call(self._living[self.process])
        except ConnectionRefusedError:
            self.dead_processes.add(self.process)
            del self._living[self.process]
            self._socket, self.unanswered_calls = None, 0
        except OSError:
            self.unanswered_calls += self._has_heard

    def _call(self, address: Address) -> None:
        if self._socket is None:
            line = socket.socket(type=socket.SOCK_DGRAM)
            line.connect((address.host, address.port))
            line.setblocking(False)
            self._socket = line
        with suppress(BlockingIOError):
            while self._socket.recv(1):
                self._has_heard, self.unanswered_calls = True, 0
        self._socket.send(address.token)
        self.unanswered_calls += self._has_heard
