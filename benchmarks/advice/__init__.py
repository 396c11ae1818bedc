"""Which protection is cheapest at a rate of failures, from measured solves."""
