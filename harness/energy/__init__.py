"""From raw samples to joules: for a sensor, a node, and the whole job."""
