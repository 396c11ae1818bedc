"""A BMC on 127.0.0.1, whose resources follow DMTF's Redfish schemas."""

import base64
import json
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

USER, PASSWORD = "monitor", "Tr0ub4dor&3é"
LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
ROOT = "/redfish/v1"


def make_certificate(folder):
    """Write a self-signed certificate for 127.0.0.1, with its key beside it."""
    certificate = Path(folder, "bmc.pem")
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bmc"
    files = "-out", certificate, "-keyout", certificate.with_suffix(".key")
    command = [*words.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
    return certificate


def link(path):
    return {"@odata.id": f"{ROOT}/{path}"}


def chassis(name, kind="RackMount", systems=("1",), metrics=None, controls=None, sensors=None):
    """Return a chassis and its resources by path. A value may be a function that gives it."""
    path = f"Chassis/{name}"
    links = {"ComputerSystems": [link(f"Systems/{system}") for system in systems]}
    resources = {path: {"Id": name, "Name": name, "ChassisType": kind, "Links": links}}
    if metrics is not None:
        resources[path]["EnvironmentMetrics"] = link(f"{path}/EnvironmentMetrics")
        resources[f"{path}/EnvironmentMetrics"] = metrics
    if controls is not None:
        resources[path]["Power"] = link(f"{path}/Power")
        resources[f"{path}/Power"] = {"PowerControl": controls}
    if sensors is not None:
        resources[path]["Sensors"] = link(f"{path}/Sensors")
        resources |= {f"{path}/Sensors/{name}": sensor for name, sensor in sensors.items()}
    return resources


def service(*all_chassis, systems=None):
    """Return a BMC's resources by path. `systems` maps each system to the chassis that it names."""
    systems = systems or {"1": ()}
    resources = {
        "Systems": {"Members": [link(f"Systems/{name}") for name in systems]},
        "Chassis": {"Members": [link(next(iter(each))) for each in all_chassis]},
    }
    for name, holders in systems.items():
        links = {"Chassis": [link(f"Chassis/{each}") for each in holders]} if holders else {}
        resources[f"Systems/{name}"] = {"Id": name, "Links": links}
    for each in all_chassis:
        resources |= each
    return resources


def drawing(watts):
    return {"PowerWatts": {"Reading": watts}}


class Bmc(ThreadingHTTPServer):
    """`misbehave` may answer a request itself, and then returns True."""

    def __init__(self, certificate):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.certificate, self.port = certificate, self.server_address[1]
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
        self.resources = service(chassis("1U", metrics=drawing(374)))
        self.misbehave = lambda request: False
        self.connections, self.requests, self.failed_logins = 0, [], 0
        self.has_ended = threading.Event()

    def finish_request(self, request, address):
        self.connections += 1
        with suppress(OSError), self.tls.wrap_socket(request, server_side=True) as secured:
            super().finish_request(secured, address)

    def write_settings(self, path="redfish.toml", **changes):
        """Write a private settings file for this BMC. None leaves a key out."""
        keys = {"address": f"https://127.0.0.1:{self.port}", "user": USER, "password": PASSWORD}
        keys |= {"ca_file": str(self.certificate), "timeout_seconds": 60} | changes
        lines = (f"{key} = {json.dumps(each)}\n" for key, each in keys.items() if each is not None)
        path = Path(path).absolute()
        path.touch(0o600)
        path.write_text("".join(lines))
        return path


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        bmc, name = self.server, self.path.removeprefix(f"{ROOT}/").rstrip("/")
        bmc.requests.append(self.path)
        if self.headers["Authorization"] != f"Basic {LOGIN}":
            bmc.failed_logins += 1
            self.answer(401, WWW_Authenticate="Basic")
        elif bmc.misbehave(self):
            pass
        elif name in bmc.resources:
            self.answer(200, json.dumps(link(name) | bmc.resources[name], default=lambda f: f()))
        else:
            self.answer(404)

    def answer(self, status, body="", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body.encode())}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode())
        return True

    def log_message(self, *_):
        pass


@contextmanager
def running_bmc(certificate):
    with Bmc(certificate) as bmc:
        threading.Thread(target=bmc.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield bmc
        finally:
            bmc.has_ended.set()
            bmc.shutdown()
