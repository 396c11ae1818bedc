"""The records in which the encoders of trace formats take one thread's timeline.

_edges.pxd declares the same records and kinds for the encoders, _perfetto.pyx and _otf2.pyx.
"""

from enum import IntEnum

import numpy as np


class Kind(IntEnum):
    """What happens at an edge. The kinds from `SEND` on belong to a transfer."""

    BEGIN = 0
    END = 1
    INSTANT = 2
    SEND = 3
    NONBLOCKING_SEND = 4
    SEND_DONE = 5
    RECEIVE_POSTED = 6
    RECEIVE = 7
    NONBLOCKING_RECEIVE = 8
    COLLECTIVE_BEGIN = 9
    COLLECTIVE_END = 10
    COLLECTIVE_POSTED = 11
    COLLECTIVE_DONE = 12


#: A moment on a timeline. A span's edge has its `region`, its `site` (0 if unknown), and as details
#: the columns from `first_key` to before `end_key` in a `row` of values. For the other kinds, `row`
#: is the index of a `TRANSFER`.
EDGE = np.dtype(
    [
        *(("time_ns", "i8"), ("kind", "i4"), ("region", "i4"), ("site", "i4"), ("row", "i4")),
        *(("first_key", "i4"), ("end_key", "i4")),
    ]
)
#: One end of a message, or a rank's share in a collective operation. Both ends of a message have
#: the same `number` and `send_ns`. A collective operation has its root as `peer`, and a code for
#: its function as `tag`.
TRANSFER = np.dtype(
    [
        *(("number", "i8"), ("send_ns", "i8"), ("sent_bytes", "i8"), ("received_bytes", "i8")),
        *(("peer", "i4"), ("communicator", "i4"), ("tag", "i8")),
    ]
)
