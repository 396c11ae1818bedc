"""A UDP echo between ranks that tells an unresponsive host from a dead process, without MPI.

MPI detects a death when a connection closes, but a host that loses power closes no connections.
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
    """The UDP address of an echo server, and the token that a ping must contain."""

    host: str
    port: int
    token: bytes


class EchoServer:
    """A UDP server whose background thread replies to each datagram that holds its token."""

    def __init__(self) -> None:
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("", 0))
        port, token = self._socket.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES)
        self.address = Address(socket.gethostname(), port, token)
        Thread(target=self._answer, daemon=True).start()

    def _answer(self) -> None:
        while True:
            with suppress(OSError):
                token, sender = self._socket.recvfrom(_TOKEN_BYTES)
                if token == self.address.token:
                    self._socket.sendto(b"!", sender)


class EchoClient:
    """A client that pings the echo server of the first live process in `address_by_process`.

    A process counts as dead when its host refuses the datagram, and the next process is then
    pinged. An unresponsive host shows as a growing count of unanswered pings.
    """

    def __init__(self, address_by_process: Mapping[int, Address]) -> None:
        self._addresses = dict(address_by_process)
        self.dead_processes: set[int] = set()
        self._socket: socket.socket | None = None
        self._has_reply = False
        self.unanswered_pings = 0

    @property
    def process(self) -> int:
        """The key in `address_by_process` of the process that is currently being pinged.

        Raises `StopIteration` if no live process is left.
        """
        return next(iter(self._addresses))

    @property
    def host(self) -> str:
        """The host of the process that is currently being pinged."""
        return self._addresses[self.process].host

    def await_first_reply(self) -> None:
        """Ping repeatedly until the first reply arrives, for at most half a second."""
        deadline = time.monotonic() + _FIRST_ANSWER_SECONDS
        while self._addresses and not self._has_reply and time.monotonic() < deadline:
            self.ping()
            time.sleep(_FIRST_ANSWER_SECONDS / 250)

    def ping(self) -> None:
        """Collect any replies and send one ping, without waiting for its reply.

        A refusal adds the process to `dead_processes`, and the next call pings the next process.
        `unanswered_pings` counts the pings since the last reply. It stays 0 until a first reply,
        because a firewall may be dropping all pings.
        """
        if not self._addresses:
            return
        try:
            self._send_ping(self._addresses[self.process])
        except ConnectionRefusedError:
            self.dead_processes.add(self.process)
            del self._addresses[self.process]
            self._socket, self.unanswered_pings = None, 0
        except OSError:
            self.unanswered_pings += self._has_reply

    def _send_ping(self, address: Address) -> None:
        if self._socket is None:
            connection = socket.socket(type=socket.SOCK_DGRAM)
            connection.connect((address.host, address.port))
            connection.setblocking(False)
            self._socket = connection
        with suppress(BlockingIOError):
            while self._socket.recv(1):
                self._has_reply, self.unanswered_pings = True, 0
        self._socket.send(address.token)
        self.unanswered_pings += self._has_reply
