"""Election of the one process that samples each node of a run.

The sampler may be the run's owner, an agent or a rank. It binds a host-wide socket name, which acts
as a lock. The node's ranks send to that socket to request an extra reading when their phase
changes.
"""

import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.base import DiscoverySettings
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.locks import bind_on_this_host

_MIN_GAP_SECONDS, _MAX_REQUESTS_IN_A_ROW = 0.02, 10


class NodeSampling:
    """A process's handle for becoming its node's sampler, or for requesting readings from it.

    `token` identifies the run's output.
    """

    def __init__(self, token: str) -> None:
        node = hashlib.sha256(os.fsencode(node_name())).hexdigest()[:16]
        self._name = f"solvemeter-samples-{token}-{node}"
        self._listener: socket.socket | None = None
        self._sampler: Sampler | None = None
        self._budget_spent_until = 0.0

    def take_node(self) -> bool:
        """Try to become the node's only sampler, and return whether this call achieved that.

        On success the caller must call `start`.
        """
        if self._listener:
            return False
        self._listener = bind_on_this_host(self._name)
        return self._listener is not None

    def start(
        self, search: DiscoverySettings, write: Callable[[str], object], is_patient: bool = False
    ) -> None:
        """Start polling the meters and serving requests for extra readings, after `take_node`.

        This waits for the meters' first readings, for up to a minute if `is_patient`.
        """
        self._sampler = Sampler(search, write, is_patient=is_patient)
        arguments = self._listener, self._sampler
        threading.Thread(target=_serve, args=arguments, daemon=True).start()

    def sample_now(self) -> bool:
        """Ask the node's sampler for an extra reading, without waiting for it.

        Return False if the request was dropped to limit the rate. True does not mean that it
        arrived.
        """
        # Each sample slows the program, which may have thousands of phases, so limit the rate.
        now = time.monotonic()
        earliest = now - _MAX_REQUESTS_IN_A_ROW * _MIN_GAP_SECONDS
        self._budget_spent_until = max(self._budget_spent_until, earliest)
        if self._budget_spent_until > now:
            return False
        self._budget_spent_until += _MIN_GAP_SECONDS
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"!", socket.MSG_DONTWAIT, f"\0{self._name}")
        return True

    def stop(self) -> None:
        """Take the last samples and release the node, if this process is its sampler."""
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
