"""Making sure that one process samples each node of a run, whichever process that is.

The sampler may be the run's owner, an agent or a rank. It holds a name on its host, at which the
node's ranks ask it for an extra reading when their phase changes.
"""

import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.locks import bind_on_this_host

_LEAST_GAP_SECONDS, _REQUESTS_AT_ONCE = 0.02, 10


class NodeSampling:
    """One process's part in sampling its node. `token` is that of the run's output."""

    def __init__(self, token: str) -> None:
        node = hashlib.sha256(os.fsencode(node_name())).hexdigest()[:16]
        self._name = f"solvemeter-samples-{token}-{node}"
        self._listener: socket.socket | None = None
        self._sampler: Sampler | None = None
        self._budget_spent_until = 0.0

    def take_node(self) -> bool:
        """Return True if this process has just become the node's sampler. It must then `start`."""
        if self._listener:
            return False
        self._listener = bind_on_this_host(self._name)
        return self._listener is not None

    def start(self, search: Search, write: Callable[[str], object]) -> None:
        self._sampler = Sampler(search, write)
        arguments = self._listener, self._sampler
        threading.Thread(target=_serve, args=arguments, daemon=True).start()

    def sample_now(self) -> bool:
        """Ask the node's sampler for an extra reading. Return False if that was too soon."""
        # Samples cost the program time, so one with thousands of phases gets a few at a time.
        now = time.monotonic()
        earliest = now - _REQUESTS_AT_ONCE * _LEAST_GAP_SECONDS
        self._budget_spent_until = max(self._budget_spent_until, earliest)
        if self._budget_spent_until > now:
            return False
        self._budget_spent_until += _LEAST_GAP_SECONDS
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.sendto(b"!", socket.MSG_DONTWAIT, f"\0{self._name}")
        return True

    def stop(self) -> None:
        """Take the last samples, if this process is the sampler."""
        if self._sampler:
            self._sampler.stop()
        if self._listener:
            self._listener.shutdown(socket.SHUT_RD)
            self._listener.close()
        self._listener = self._sampler = None


def _serve(listener: socket.socket, sampler: Sampler) -> None:
    with suppress(OSError):
        while listener.recv(1):
            sampler.sample_now()
