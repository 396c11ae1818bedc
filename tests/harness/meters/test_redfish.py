"""The Redfish meter against a mock BMC on 127.0.0.1."""

import math
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from solvemeter.errors import Unavailable
from solvemeter.harness.energy.node import account_node
from solvemeter.harness.launch import openmpi
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.meters import redfish, redfish_client, sample_log
from solvemeter.harness.meters.base import DiscoverySettings, Unreadable
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.storage.run_file import TABLES, read_run

from support.commands import solvemeter, strict_json
from support.meters import SEARCH, account
from support.redfish import (
    LOGIN,
    PASSWORD,
    ROOT,
    chassis,
    drawing,
    make_certificate,
    running_bmc,
    service,
)

SECRET = PASSWORD[:9]  # Every encoding of the password has these characters.


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def bmc(certificate, monkeypatch):
    monkeypatch.setattr(redfish_client, "RETRY_SECONDS", (0, *redfish_client.RETRY_SECONDS[1:]))
    with running_bmc(certificate) as bmc:
        monkeypatch.setenv("SOLVEMETER_REDFISH", str(bmc.write_settings()))
        yield bmc


def watts():
    """The mean power that a run of ten seconds reports."""
    joules, total = account("redfish", redfish.discover, lambda t: None)
    assert total == ["node"]
    return joules["node"] / 10


def reason():
    """Why there is no meter. A run notes that, and the text never has the password."""
    with pytest.raises(Unreadable) as refusal:
        redfish.discover(SEARCH)
    text = f"{refusal.value}; {refusal.value.remedy}"
    assert refusal.value.remedy and SECRET not in text and LOGIN not in text
    return text


def control(watts, context=None, state="Enabled"):
    metrics = {"IntervalInMin": 30, "AverageConsumedWatts": 319}
    fields = {"PowerConsumedWatts": watts, "PowerMetrics": metrics, "Status": {"State": state}}
    return fields | ({"PhysicalContext": context} if context else {})


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"metrics": drawing(374), "controls": [control(344)]}, 374),
        ({"metrics": drawing(374.5) | {"EnergykWh": {"Reading": 325675}}}, 374.5),
        ({"controls": [control(344)]}, 344),
        ({"metrics": drawing(None), "controls": [control(344)]}, 344),
        ({"metrics": {"PowerWatts": None}, "controls": [control(344)]}, 344),
        ({"metrics": drawing(0), "controls": [control(344)]}, 344),
        ({"metrics": drawing(65535), "controls": [control(344)]}, 344),
        ({"metrics": drawing(65535)}, None),
        ({"controls": [control(120, "CPUSubsystem"), control(344)]}, 344),
        ({"controls": [control(120), control(344, "Chassis")]}, 344),
        ({"controls": [control(120), control(344)]}, None),
        ({"controls": [control(120, "CPUSubsystem")]}, None),
        ({"controls": [control(344, state="Disabled")]}, None),
        ({"metrics": {}, "controls": [{"MemberId": "0"}]}, None),
        ({}, None),
    ],
)
def test_the_power_of_the_whole_chassis_is_read_or_none(bmc, resources, expected):
    bmc.resources = service(chassis("1U", **resources))
    if expected:
        assert watts() == expected
    else:
        assert "neither the power nor the energy of the chassis 1U" in reason()


@pytest.mark.parametrize("status", [200, 403, 404, 500])
def test_a_resource_that_fails_gives_way_to_the_older_one(bmc, status):
    bmc.resources = service(chassis("1U", metrics=drawing(1), controls=[control(344)]))
    bmc.misbehave = lambda request: "Metrics" in request.path and request.answer(status, "<html>")
    assert [watts(), watts()] == [344, 344]
    del bmc.resources["Chassis/1U"]["Power"]
    assert "answered /redfish/v1/Chassis/1U/EnvironmentMetrics with" in reason()


@pytest.mark.parametrize("status", [401, 503])
def test_one_failure_while_the_reading_is_sought_does_not_lose_the_meter(bmc, status):
    bmc.misbehave = lambda request: len(bmc.requests) == 2 and request.answer(status)
    assert watts() == 374


NODE = chassis("node1", "Blade", metrics=drawing(300))
NEIGHBOUR = chassis("node2", "Blade", ["2"], metrics=drawing(500))
ENCLOSURE = chassis("box", "Enclosure", metrics=drawing(2000))
GPU = chassis("gpu", "Module", (), metrics=drawing(70))
BOARD = chassis("board", metrics=drawing(40))  # OpenBMC shows each of its boards like this.
BLADES = service(ENCLOSURE, NEIGHBOUR, NODE, systems={"1": ["node1"], "2": ["node2"]})


@pytest.mark.parametrize(
    ("resources", "named", "expected"),
    [
        (service(ENCLOSURE, GPU, NODE), None, 300),
        (service(ENCLOSURE, BOARD, NODE, systems={"1": ["box", "node1"]}), None, 300),
        (service(BOARD, NODE), None, "out of: board, node1; name the node's own as chassis"),
        (service(ENCLOSURE, GPU), None, "out of: box, gpu"),
        (BLADES, None, "out of: box, node2, node1"),
        (BLADES, "{node}", 300),
        (BLADES, "node9", "Chassis/node9 with status 404"),
    ],
)
def test_only_the_nodes_own_chassis_is_read(bmc, monkeypatch, resources, named, expected):
    monkeypatch.setenv("SOLVEMETER_NODE", "node1.cluster")
    bmc.resources = resources
    bmc.write_settings(chassis=named)
    assert expected in reason() if isinstance(expected, str) else watts() == expected


@pytest.mark.parametrize(
    ("kind", "joules_per_unit", "sensor"),
    [
        ("EnergyJoules", 1, None),
        ("EnergykWh", 3_600_000, None),
        ("EnergyWh", 3600, "Total"),
        ("EnergykWh", 3_600_000, "Total"),
    ],
)
def test_an_energy_counter_is_converted_to_joules(bmc, kind, joules_per_unit, sensor):
    now = {}
    counter = {"Reading": lambda: 7 + 400 * now["t"] / joules_per_unit}
    sensors = {"Total": counter | {"ReadingType": kind}}
    metrics = drawing(99) if sensor else {kind: counter}
    bmc.resources = service(chassis("1U", metrics=metrics, sensors=sensors))
    bmc.write_settings(sensor=sensor)
    assert account("redfish", redfish.discover, lambda t: now.update(t=t))[0] == {"node": 4000}


def test_a_sensor_declares_its_update_interval_and_its_type(bmc):
    power = {"Reading": 374, "DataSourceUri": f"{ROOT}/Chassis/1U/Sensors/Total"}
    sensors = {
        "Total": {"Reading": 374, "ReadingType": "Power", "SensingInterval": "PT20S"},
        "Fan": {"Reading": 45, "ReadingType": "Percent"},
    }
    bmc.resources = service(chassis("1U", metrics={"PowerWatts": power}, sensors=sensors))
    assert redfish.discover(SEARCH).sensors[0].update_seconds == 20
    bmc.write_settings(sensor="Fan")
    assert "Sensors/Fan measures neither power nor energy" in reason()


def test_a_null_reading_is_unknown_and_not_zero(bmc):
    meter = redfish.discover(SEARCH)
    bmc.resources["Chassis/1U/EnvironmentMetrics"] = drawing(None)
    assert math.isnan(meter.read()[0])


def counted_run(bmc, seconds, step_joules, reset_at=math.inf):
    """Account a run at 400 W, with a counter that starts three quarters of the way into a step."""
    bmc.resources = service(chassis("1U", metrics={"EnergykWh": {"Reading": 325675}}))
    lines = list(sample_log.sensor_lines("redfish", redfish.discover(SEARCH).sensors))
    for second in range(seconds + 1):
        joules = 400 * (second - reset_at if second >= reset_at else second + 9000)
        steps = math.floor(joules / step_joules + 0.75)
        lines.append(sample_log.sample_line("redfish", second * 10**9, [steps * step_joules]))
    return account_node(sample_log.NodeSamples(lines), np.array([0.0, 20, seconds]))


@pytest.mark.parametrize(("seconds", "step_joules"), [(600, 3.6e6), (25, 3600), (200, 36_000)])
def test_a_counter_that_is_too_coarse_for_the_run_gives_no_number(bmc, seconds, step_joules):
    node = counted_run(bmc, seconds, step_joules)
    assert not node.is_measured
    assert "advanced too rarely to measure this run" in node.notes[0]


@pytest.mark.parametrize(
    ("step_joules", "reset_at"), [(1, 300), (3600, math.inf), (3600, 300), (18_000, math.inf)]
)
def test_a_run_is_measured_between_a_counters_steps_and_across_a_reset(bmc, step_joules, reset_at):
    node = counted_run(bmc, 1000, step_joules, reset_at)
    np.testing.assert_allclose(node.components["node"].joules, [8000, 392_000], rtol=0.01)
    assert node.components["node"].too_short.tolist() == [step_joules > 1, False]
    assert "is estimated over" in node.notes[0]


def test_nothing_is_contacted_unless_an_address_is_configured(bmc, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a name was looked up"))
    bmc.write_settings(address=None)
    assert "missing required field `address`" in reason()
    monkeypatch.delenv("SOLVEMETER_REDFISH")
    with pytest.raises(Unavailable, match="SOLVEMETER_REDFISH is not set") as refusal:
        redfish.discover(SEARCH)
    assert not isinstance(refusal.value, Unreadable)  # It is not worth a note in every run.


def test_the_address_has_the_nodes_name_and_no_proxy_is_used(bmc, certificate, monkeypatch):
    with running_bmc(certificate) as proxy:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("SSLKEYLOGFILE", "keys")
        monkeypatch.setenv("SOLVEMETER_NODE", f"{bmc.port}.cluster")
        bmc.write_settings(address="127.0.0.1:{node}")
        assert (watts(), proxy.connections, Path("keys").exists()) == (374, 0, False)


@pytest.mark.parametrize("way", ["redirect", "link"])
@pytest.mark.parametrize("target", ["https://{other}", "//{other}", "http://{own}"])
def test_no_redirect_or_link_leads_to_another_server(bmc, certificate, way, target):
    with running_bmc(certificate) as other:
        url = target.format(other=f"127.0.0.1:{other.port}", own=f"127.0.0.1:{bmc.port}")
        url += f"{ROOT}/Chassis/1U"
        if way == "link":
            bmc.resources["Chassis"] = {"Members": [{"@odata.id": url}]}
        else:
            bmc.misbehave = lambda request: request.answer(307, Location=url)
        assert "referred to another address" in reason()
        assert (other.connections, bmc.connections) == (0, 1)


def test_a_redirect_within_the_bmc_is_followed(bmc):
    bmc.misbehave = lambda r: r.path[-1] != "/" and r.answer(308, Location=f"{r.path}/")
    assert watts() == 374


def test_the_certificate_is_verified_before_the_password_is_sent(bmc, tmp_path):
    for changes, cause in [
        ({"ca_file": None}, "is not trusted: self"),
        ({"ca_file": make_certificate(tmp_path).name}, "is not trusted: self"),
        ({"ca_file": "missing.pem"}, "cannot load the ca_file"),
    ]:
        bmc.write_settings(**changes)
        assert cause in reason()
    assert bmc.requests == []
    bmc.write_settings(ca_file=None, verify=False)
    assert watts() == 374


def trickle(request):
    with suppress(OSError):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
        while not request.server.has_ended.wait(0.02):
            request.wfile.write(b"x")
    return True


@pytest.mark.parametrize(
    ("misbehave", "cause"),
    [
        (lambda request: request.server.has_ended.wait(), "gave no answer in 0.2 s"),
        (trickle, "gave no answer in 0.2 s"),
        (lambda request: request.answer(503, PASSWORD), "with status 503"),
        (lambda request: request.answer(302, Location=request.path), "with status 302"),
        (lambda request: request.answer(200, f"<html>{PASSWORD}"), "not that Redfish resource"),
        (lambda request: request.answer(200, '{"Members": 3}'), "not that Redfish resource"),
        (lambda request: request.wfile.write(f"{PASSWORD}\r\n".encode()), "BadStatusLine"),
    ],
)
def test_a_bmc_that_misbehaves_gives_a_reason(bmc, misbehave, cause):
    bmc.misbehave = misbehave
    bmc.write_settings(timeout_seconds=0.2 if "no answer" in cause else 60)
    assert cause in reason()


def test_a_closed_port_gives_a_reason(bmc):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        bmc.write_settings(address=f"127.0.0.1:{closed.getsockname()[1]}")
        assert "Connection refused" in reason()


def test_readings_go_on_after_a_closed_connection_and_after_an_outage(bmc):
    meter = redfish.discover(SEARCH)
    bmc.misbehave = lambda request: setattr(request, "close_connection", True)
    assert [meter.read(), meter.read(), meter.read()] == [[374]] * 3
    bmc.misbehave = lambda request: request.answer(503)
    with pytest.raises(Unreadable, match="503"):
        meter.read()
    bmc.misbehave = lambda request: False
    assert meter.read() == [374]


def test_a_wrong_password_is_sent_once_until_the_file_is_modified(bmc):
    path = bmc.write_settings(password=f"{PASSWORD}!")
    with ThreadPoolExecutor(5) as jobs:
        reasons = list(jobs.map(lambda _: reason(), range(10)))
    assert all("refused the user or the password" in text for text in reasons)
    assert bmc.failed_logins == 1
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))
    assert "touch that file" in reason()
    assert bmc.failed_logins == 2


@pytest.mark.parametrize("status", [401, 403])
def test_a_login_that_is_withdrawn_is_tried_four_times_by_all_jobs(bmc, monkeypatch, status):
    meter, began, minutes_of_attempts = redfish.discover(SEARCH), time.time(), []
    clock = SimpleNamespace(time=lambda: began + 60 * minute, monotonic=time.monotonic)
    monkeypatch.setattr(redfish_client, "time", clock)
    bmc.misbehave = lambda request: minutes_of_attempts.append(minute) or request.answer(status)
    for minute in (0, 0.1, 1, 14, 16, 17, 370, 380, 381, 10**6):
        with pytest.raises(Unreadable, match="refused"):
            meter.read()
        if minute:
            assert "not sent again" in reason()
    assert minutes_of_attempts == [0, 0.1, 16, 380]


def test_single_refusals_stop_neither_a_meter_nor_the_next_job(bmc):
    meter = redfish.discover(SEARCH)
    for recover in [meter.read] * 5 + [lambda: [watts()]]:
        bmc.misbehave = lambda request: request.answer(401)
        with pytest.raises(Unreadable, match="401"):
            meter.read()
        bmc.misbehave = lambda request: False
        assert recover() == [374]
    assert list(Path().glob(".solvemeter-refused-*")) == []


def test_a_running_meter_follows_its_settings_file(bmc):
    def modify(**changes):
        earlier_ns = Path("redfish.toml").stat().st_mtime_ns
        os.utime(bmc.write_settings(**changes), ns=(0, earlier_ns + 10**9))

    counter = {"Total": {"Reading": 5, "ReadingType": "EnergykWh"}}
    bmc.resources = service(chassis("1U", metrics=drawing(374), sensors=counter), GPU)
    meter = redfish.discover(SEARCH)
    for changes, cause in [({"password": "no"}, "refused"), ({"sensor": "Total"}, "now lead to")]:
        modify(**changes)
        for _ in range(3):
            with pytest.raises(Unreadable, match=cause):
                meter.read()
    modify(chassis="gpu")
    assert math.isnan(meter.read()[0])
    Path("redfish.toml").unlink()
    assert (meter.read(), bmc.failed_logins) == ([70], 1)


def test_a_refusal_is_remembered_though_the_settings_folder_is_read_only(bmc, monkeypatch):
    def create(path, flags, *arguments, create=os.open, **options):
        if flags & os.O_CREAT and Path(path).parent == Path.cwd():
            raise PermissionError
        return create(path, flags, *arguments, **options)

    bmc.write_settings(password="wrong")
    Path("lock").mkdir()
    monkeypatch.setattr(redfish_client, "_REFUSAL_FOLDERS", [Path("lock")])
    monkeypatch.setattr(os, "open", create)  # Root could write there whatever its mode.
    assert ("401" in reason(), "not sent again" in reason(), bmc.failed_logins) == (True, True, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"password = {PASSWORD}\n", "not valid TOML at line 1"),
        (f'"{PASSWORD}" = 1\n"{PASSWORD}" = 2\n', "not valid TOML at line 2"),
        (f'"{PASSWORD}" = 1\n', "a key other than address, user, password"),
        (f'password = ["{PASSWORD}"]\n', "got `array` - at `$.password`"),
        (f'address = "https://me:{PASSWORD}@127.0.0.1"\nuser = ""\npassword = ""', "not https://"),
        ('address = "http://127.0.0.1"\nuser = ""\npassword = ""', "not https://"),
        ('address = "127.0.0.1:70000"\nuser = ""\npassword = ""', "not https://"),
    ],
)
def test_a_mistake_in_the_settings_is_named_without_quoting_them(bmc, monkeypatch, text, cause):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a name was looked up"))
    Path("redfish.toml").write_text(text)
    assert cause in reason()


def test_the_settings_must_be_a_private_file_of_this_user(bmc, monkeypatch):
    Path("redfish.toml").chmod(0o640)
    assert "chmod 600" in reason()
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert "belongs to another user" in reason()
    os.mkfifo("pipe", 0o600)
    monkeypatch.setenv("SOLVEMETER_REDFISH", "pipe")
    assert "not a regular file" in reason()
    monkeypatch.setenv("SOLVEMETER_REDFISH", PASSWORD)
    assert "No such file" in reason()
    assert bmc.connections == 0


def test_a_sampler_logs_why_the_meter_is_missing(bmc, monkeypatch):
    monkeypatch.setattr("solvemeter.harness.meters.sampler._TIMEOUT_SECONDS", 60)
    bmc.write_settings(password=f"{PASSWORD}!")
    lines = []
    Sampler(DiscoverySettings(MeasurementOptions(meters=("redfish",))), lines.append).stop()
    (note,) = account_node(sample_log.NodeSamples(lines), np.array([0.0, 1])).notes
    assert "refused the user or the password" in note
    assert SECRET not in "".join(lines)


@pytest.mark.slow
def test_a_slow_bmc_measures_all_of_a_short_job(bmc):
    bmc.misbehave = lambda request: bmc.has_ended.wait(0.7)
    result = strict_json(solvemeter("measure --json -- sleep 0.2").stdout)
    assert (result["energy_source"], result["energy_complete"]) == ("redfish", True)
    assert result["mean_power_watts"] == pytest.approx(374)
    assert not any("redfish" in note for note in result["notes"])


def test_open_mpi_passes_the_name_of_the_settings_file_to_other_hosts(bmc):
    assert ["-x", redfish.SETTINGS_VARIABLE] in openmpi.options(Placement(2, "agents"))


# This command saves the spool, and the command lines and environments of the run's processes.
WITNESS = """
import contextlib, pathlib, psutil, time
spool = lambda: b"".join(map(pathlib.Path.read_bytes, pathlib.Path().glob("*.spool-*/*.*")))
while b'["sample","redfish"' not in spool():
    time.sleep(0.02)
seen, owner = spool(), psutil.Process().parent()
for process in (owner, *owner.children(recursive=True)):
    with contextlib.suppress(psutil.Error):
        seen += repr([process.cmdline(), process.environ()]).encode()
pathlib.Path("seen").write_bytes(seen)
"""


@pytest.mark.slow
def test_an_agent_measures_the_node_and_the_password_is_nowhere(bmc):
    line = "measure -o m.h5 --json --meters redfish --nodes 1 --node-launcher env --"
    done = solvemeter(line, sys.executable, "-c", WITNESS)
    result = strict_json(done.stdout)
    assert (result["energy_source"], result["energy_scope"]) == ("redfish", "node")
    assert result["mean_power_watts"] == pytest.approx(374)
    seen = Path("seen").read_text(errors="replace")
    assert "'agent'" in seen and "SOLVEMETER_REDFISH" in seen
    with np.printoptions(threshold=sys.maxsize):
        stored = repr(read_run(Path("m.h5"), TABLES)) + Path("m.h5").read_text("latin-1")
    assert "1U/PowerWatts" in stored
    for text in (done.stdout, done.stderr, seen, stored):
        assert SECRET not in text and LOGIN not in text
