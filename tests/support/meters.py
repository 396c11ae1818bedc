"""Ten seconds of a node whose meters a test sets."""

import numpy as np

from solvemeter.harness.energy.node import account_node
from solvemeter.harness.meters import sample_log
from solvemeter.harness.meters.base import DiscoverySettings
from solvemeter.harness.records.configuration import MeasurementOptions

SEARCH = DiscoverySettings(MeasurementOptions())


def sampled_node(name, discover, set_time=lambda seconds: None, search=SEARCH):
    set_time(0)
    meter = discover(search)
    samples = sample_log.NodeSamples(sample_log.sensor_lines(name, meter.sensors))
    samples.add(sample_log.log_line("left out", name, meter.left_out))
    for second in range(11):
        set_time(second)
        samples.add(sample_log.sample_line(name, second * 10**9, meter.read()))
    return account_node(samples, np.array([0.0, 10.0]))


def account(*meter):
    """Joules by component, and the components of the total."""
    node = sampled_node(*meter)
    joules = {label: round(part.joules.sum()) for label, part in node.components.items()}
    return joules, node.parts_of_total
