"""The settings file of the Redfish meter, and the HTTPS connection to the BMC that it names.

No message here quotes the settings file or the BMC's response, as either may hold the password.
The connection uses `http.client`, which knows no proxies and follows no redirects, so a request
cannot reach another host.
"""

import base64
import hashlib
import http.client
import math
import os
import re
import socket
import ssl
import stat
import time
import tomllib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Thread
from typing import Annotated, NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

import msgspec
from msgspec import Meta, Struct

from solvemeter.errors import InputError
from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.base import Unreadable
from solvemeter.locks import bind_on_this_host
from solvemeter.text import read_text

_ADDRESS = re.compile(
    r"(?:https://)?([\w-]+(?:\.[\w-]+)*\.?|\[[\da-f:]+\])(?::(\d{1,5}))?(?:/(?:redfish/v1/?)?)?",
    re.ASCII | re.IGNORECASE,
)
_FILE = "the Redfish settings file"
_FILE_REMEDY = "see Redfish in docs/reference/meters.md"
_LOGIN_REMEDY = "correct the account or the settings file, and touch that file to try again"
_MAX_RESPONSE_BYTES, _MAX_REDIRECTS = 2**20, 2
_POLL_SECONDS = 0.02
#: The pause before each new attempt at a login that had worked, after which there are no more. A
#: BMC usually locks an account after three or five failures within some minutes.
RETRY_SECONDS = (1.0, 15 * 60.0, 6 * 3600.0)
# A refused login is recorded beside the settings file, or else in one of these. A batch system may
# give each job its own /tmp.
_REFUSAL_FOLDERS = (Path("/run/lock"), Path("/var/tmp"))

_Resource = TypeVar("_Resource")


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of the settings file, which docs/reference/meters.md describes."""

    address: str
    user: str
    password: str
    ca_file: str | None = None
    verify: bool = True
    chassis: str | None = None
    sensor: str | None = None
    timeout_seconds: Annotated[float, Meta(gt=0, le=60)] = 5.0

    def __repr__(self) -> str:
        return "Settings(...)"


class BadResource(Unreadable):
    """The error for one resource that the BMC does not deliver, although others may work."""


class MayPass(Unreadable):
    """The error for a fault that may be over after the first of `RETRY_SECONDS`."""


class _ServerError(BadResource, MayPass):
    """The error for a response with a status of 500 or above."""


def read_settings(path: Path) -> Settings:
    """Read a settings file that only this user can access, or raise `Unreadable`.

    `{node}` in the address and the chassis is replaced by this node's name without its domain.
    """
    try:
        status = path.stat()
    except OSError as error:
        raise Unreadable(f"cannot open {_FILE}: {error.strerror}", _FILE_REMEDY) from None
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable(f"{_FILE} is not a regular file", _FILE_REMEDY)
    if status.st_uid != os.geteuid():
        raise Unreadable(f"{_FILE} belongs to another user", "name a file of your own")
    if status.st_mode & 0o077:
        raise Unreadable(f"other users have access to {_FILE}", f"chmod 600 {path}")
    try:
        settings = msgspec.convert(tomllib.loads(read_text(path)), Settings)
    except InputError as error:
        raise Unreadable(str(error), _FILE_REMEDY) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line = re.search(r"\(at (line \d+), column \d+\)$", str(error))
        where = f" at {line[1]}" if line else ""
        raise Unreadable(f"{_FILE} is not valid TOML{where}", "put each text in quotes") from None
    except msgspec.ValidationError as error:
        cause = str(error)  # This names a key and a type, but never a value.
        if "unknown field" in cause:
            cause = f"it has a key other than {', '.join(Settings.__struct_fields__)}"
        raise Unreadable(f"{_FILE} is not valid: {cause}", _FILE_REMEDY) from None
    node = node_name().partition(".")[0]
    return msgspec.structs.replace(
        settings,
        address=settings.address.replace("{node}", node),
        chassis=settings.chassis and settings.chassis.replace("{node}", node),
        ca_file=settings.ca_file and str(path.parent / settings.ca_file),
    )


class Bmc:
    """A client that gets resources from the one BMC that a settings file names.

    Every failure raises `Unreadable`. Once the BMC has refused the login, no process on this node
    sends that password again until the settings file is modified, so the account is not locked. If
    that login had worked before, it is tried again after each of `RETRY_SECONDS`.
    """

    def __init__(self, settings_path: Path) -> None:
        self._settings_path, self._modified_ns = settings_path, _modified_ns(settings_path)
        self.settings = settings = read_settings(settings_path)
        address = _ADDRESS.fullmatch(settings.address)
        if not address or not 0 < int(address[2] or 443) < 2**16:
            raise Unreadable(f"the address in {_FILE} is not https://HOST[:PORT]", _FILE_REMEDY)
        self._host, self._port = address[1].strip("[]").lower(), int(address[2] or 443)
        self._origin = f"https://{address[1]}:{self._port}"
        self.name = f"the BMC at {self._origin}"
        self._tls = _tls_context(settings)
        login = base64.b64encode(f"{settings.user}:{settings.password}".encode()).decode()
        self._headers = {"Authorization": f"Basic {login}", "Accept": "application/json"}
        self._connection: http.client.HTTPSConnection | None = None
        self._refusal = _RefusalRecord(settings_path, self._modified_ns)
        self._is_accepted, self._delivered_paths = False, set[str]()

    @property
    def is_outdated(self) -> bool:
        """Whether the settings file was modified after it was read. Its removal does not count."""
        return _modified_ns(self._settings_path) not in (None, self._modified_ns)

    def get(self, link: str, kind: type[_Resource]) -> _Resource:
        """Get the resource at a path or URL on this BMC, and decode it as `kind`."""
        path = self._path_of(link, "/")
        for _ in range(1 + _MAX_REDIRECTS):
            status, location, body = self._get_logged_in(path)
            if status not in (301, 302, 307, 308):
                break
            path = self._path_of(location, path)
        if status != 200:
            error = _ServerError if status >= 500 else BadResource
            raise error(f"{self.name} answered {path} with status {status}", "check the BMC")
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            reason = f"{self.name} answered {path} with something that is not that Redfish resource"
            raise BadResource(reason, "check the address") from None

    def _path_of(self, link: str, base_path: str) -> str:
        """Return the path that a link or a redirect leads to, unless it leaves this BMC."""
        with suppress(ValueError):
            url = urlsplit(urljoin(self._origin + base_path, link))
            if (url.scheme, url.hostname, url.port or 443) == ("https", self._host, self._port):
                return url.path
        reason = f"{self.name} referred to another address, which is not followed"
        raise Unreadable(reason, "give the address of the node's own BMC")

    def _get_logged_in(self, path: str) -> tuple[int, str, bytes]:
        """Send a request, unless the login is known to be refused, and record a new refusal."""
        turn = self._refusal.taking_turn(self.settings.timeout_seconds)
        with nullcontext() if self._is_accepted else turn:
            refusal, refused = self._refusal.read(), f"{self.name} refused the user or the password"
            if refusal and not self._is_accepted and (seconds := refusal.seconds_to_wait()) > 0:
                until = f" for {seconds:.0f} s" if refusal.retries else ""
                raise Unreadable(f"{refused}, so they are not sent again{until}", _LOGIN_REMEDY)
            status, location, body = self._get_in_time(path)
            # An account that has logged in gets 403 for a resource that its role may not read.
            is_forbidden = self._is_accepted and path not in self._delivered_paths
            if status == 401 or (status == 403 and not is_forbidden):
                retries = len(RETRY_SECONDS) if self._is_accepted else 0
                self._refusal.write(max(refusal.retries - 1, 0) if refusal else retries)
                error = MayPass if self._is_accepted and not refusal else Unreadable
                self._is_accepted = False
                raise error(f"{refused} (status {status})", _LOGIN_REMEDY)
            if status == 200:
                self._is_accepted = True
                self._delivered_paths.add(path)
                if refusal:
                    self._refusal.remove()
        return status, location, body

    def _get_in_time(self, path: str) -> tuple[int, str, bytes]:
        """Send a request, and return the response's status, Location header and body.

        A thread sends it, because a socket's time-out covers neither the lookup of a name nor a
        response that trickles in.
        """
        seconds, is_reused = self.settings.timeout_seconds, self._connection is not None
        connection = self._connection or http.client.HTTPSConnection(
            self._host, self._port, timeout=seconds, context=self._tls
        )
        self._connection, answer = None, Future[tuple[int, str, bytes]]()

        def exchange() -> None:
            try:
                connection.request("GET", path, headers=self._headers)
                with connection.getresponse() as response:
                    body = response.read(_MAX_RESPONSE_BYTES)
                    if not response.isclosed():
                        connection.close()
                answer.set_result((response.status, response.getheader("Location", ""), body))
            except Exception as error:
                connection.close()
                answer.set_exception(error)

        Thread(target=exchange, daemon=True).start()
        try:
            answer.result(seconds)
        except TimeoutError:
            with suppress(OSError, AttributeError):
                connection.sock.shutdown(socket.SHUT_RDWR)
            reason = f"{self.name} gave no answer in {seconds:g} s"
            raise Unreadable(reason, "check the address, or raise timeout_seconds") from None
        except ssl.SSLCertVerificationError as error:
            reason = f"the certificate of {self.name} is not trusted: {error.verify_message}"
            raise Unreadable(reason, "name the certificate that signed it as ca_file") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            if is_reused:  # A BMC may close an idle connection at any time.
                return self._get_in_time(path)
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Unreadable(f"cannot read {self.name}: {cause}", "check the address") from None
        self._connection = connection
        return answer.result()


class _Refusal(NamedTuple):
    """The time at which a BMC last refused a login, and how many more attempts are allowed."""

    unix_seconds: float
    retries: int

    def seconds_to_wait(self) -> float:
        """Return the time until the next attempt, which is infinite if none is left."""
        if not 0 < self.retries <= len(RETRY_SECONDS):
            return math.inf
        return self.unix_seconds + RETRY_SECONDS[-self.retries] - time.time()


class _RefusalRecord:
    """A file which records that a BMC refused the login of one version of a settings file.

    Each job samples in a new process, so a refusal has to be remembered outside the process. The
    file's size is the number of attempts that are left, so it never needs to be opened for reading.
    """

    def __init__(self, settings_path: Path, modified_ns: int | None) -> None:
        version = settings_path.resolve(), modified_ns, node_name()
        self._name = f"solvemeter-refused-{hashlib.sha256(repr(version).encode()).hexdigest()[:16]}"
        folders = settings_path.parent, *_REFUSAL_FOLDERS
        self._paths = [folder / f".{self._name}" for folder in folders]
        self._unwritten: _Refusal | None = None

    def read(self) -> _Refusal | None:
        """Return the refusal that this user has recorded. Another user's file is ignored."""
        for path in self._paths:
            with suppress(OSError):
                if (status := path.lstat()).st_uid == os.geteuid():
                    return _Refusal(status.st_mtime, status.st_size)
        return self._unwritten

    def write(self, retries: int) -> None:
        """Record a refusal in the first folder that can be written, without following a link."""
        self.remove()
        refusal = _Refusal(time.time(), retries)
        for path in self._paths:
            with suppress(OSError):
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                with os.fdopen(descriptor, "wb") as file:
                    file.truncate(retries)
                    # A file server would stamp the file by its own clock.
                    os.utime(descriptor, (refusal.unix_seconds,) * 2)
                return
        self._unwritten = refusal

    def remove(self) -> None:
        """Forget the refusal, and leave any other user's file alone."""
        self._unwritten = None
        for path in self._paths:
            with suppress(OSError):
                if path.lstat().st_uid == os.geteuid():
                    path.unlink()

    @contextmanager
    def taking_turn(self, seconds: float) -> Iterator[None]:
        """Wait up to `seconds` for other processes on this node, so that only one tries a login."""
        deadline = time.monotonic() + seconds
        while not (lock := bind_on_this_host(self._name)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        with lock or nullcontext():
            yield


def _modified_ns(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return None


def _tls_context(settings: Settings) -> ssl.SSLContext:
    """Return a TLS context that trusts `ca_file`, or else the system's authorities.

    `ssl.create_default_context` is avoided, since it writes the keys of each connection to the file
    in SSLKEYLOGFILE, and so would disclose the password.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not settings.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif not settings.ca_file:
        context.load_default_certs()
    else:
        try:
            context.load_verify_locations(settings.ca_file)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            reason = f"cannot load the ca_file of {_FILE}: {cause}"
            raise Unreadable(reason, "name a file of certificates in PEM format") from None
    return context
