"""The table of MPI functions that end a burst: all that can communicate or wait.

The build generates the C wrappers from this table, so this module imports nothing of solvemeter.
The C expressions in it call the helpers of native/sizes.h and native/requests.h.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Call:
    """An MPI function to intercept, with the fragments of C that its wrapper needs."""

    name: str
    #: The names of the parameters, separated by spaces. A name determines its C type.
    parameters: str
    #: An expression for the call's bytes: the larger of what the rank sends and what it receives.
    moved_bytes: str = "0"
    #: For a poll such as MPI_Test, an expression that is true if the call found something.
    found: str = ""
    #: For a call that completes requests, expressions for their number and their indices.
    completes: str = ""
    #: A statement to run before the MPI function.
    before: str = ""


_BUFFER = "buffer count type"
_OUT, _IN = "sendbuf sendcount sendtype", "recvbuf recvcount recvtype"
_OUT_V, _IN_V = "sendbuf sendcounts sdispls sendtype", "recvbuf recvcounts rdispls recvtype"
_OUT_W, _IN_W = "sendbuf sendcounts sdispls sendtypes", "recvbuf recvcounts rdispls recvtypes"
_TARGET = "peer displacement target_count target_type"
_MESSAGE, _DATA = "message(count, type, peer)", "data(count, type)"
_RECEIVED = "received(status)"

# The functions that move none of the program's data, by their number of arguments.
_WITHOUT_DATA = {
    0: "Buffer_flush",
    1: """Buffer_iflush Cancel Comm_disconnect Comm_flush_buffer Comm_free File_close File_sync
        Session_flush_buffer Win_complete Win_flush_all Win_flush_local_all Win_free Win_sync
        Win_unlock_all Win_wait MPIX_Comm_revoke""",
    2: """Buffer_detach Comm_dup Comm_iflush_buffer Comm_join Comm_set_info File_delete
        File_get_position_shared File_get_size File_preallocate File_set_atomicity File_set_info
        File_set_size Pready Session_iflush_buffer Win_fence Win_flush Win_flush_local Win_lock_all
        Win_set_info Win_unlock MPIX_Comm_agree MPIX_Comm_shrink""",
    3: """Cart_sub Comm_create Comm_detach_buffer Comm_dup_with_info Comm_idup File_seek
        File_seek_shared Intercomm_merge Lookup_name Pready_list Pready_range Publish_name
        Session_detach_buffer Unpublish_name Win_create_dynamic Win_post Win_start
        MPIX_Comm_iagree MPIX_Comm_ishrink""",
    4: "Comm_create_group Comm_idup_with_info Comm_split Probe Win_lock",
    5: "Comm_accept Comm_connect Comm_create_from_group Comm_split_type File_open Mprobe",
    6: """Cart_create File_set_view Graph_create Intercomm_create Win_allocate Win_allocate_shared
        Win_create""",
    8: "Comm_spawn Intercomm_create_from_groups",
    9: "Comm_spawn_multiple Dist_graph_create",
    10: "Dist_graph_create_adjacent",
}


def _polls() -> Iterator[Call]:
    yield Call("Test", "request flag status", found="*flag", completes="1, NULL")
    yield Call("Testall", "length requests flag statuses", found="*flag", completes="length, NULL")
    of_any, of_some = "length requests index flag status", "length requests done indices statuses"
    yield Call("Testany", of_any, found="*flag", completes="*index >= 0, index")
    yield Call("Testsome", of_some, found="*done", completes="*done, indices")
    yield Call("Request_get_status", "handle flag status", found="*flag")
    yield Call("Request_get_status_all", "length requests flag statuses", found="*flag")
    yield Call("Request_get_status_any", of_any, found="*flag")
    yield Call("Request_get_status_some", of_some, found="*done")
    yield Call("Iprobe", "peer tag comm flag status", found="*flag")
    yield Call("Improbe", "peer tag comm flag matched status", found="*flag")
    yield Call("Parrived", "handle partition flag", found="*flag")
    yield Call("Win_test", "win flag", found="*flag")


def _requests() -> Iterator[Call]:
    yield Call("Wait", "request status", completes="1, NULL")
    yield Call("Waitall", "length requests statuses", completes="length, NULL")
    yield Call("Waitany", "length requests index status", completes="*index >= 0, index")
    yield Call("Waitsome", "length requests done indices statuses", completes="*done, indices")
    yield Call("Request_free", "request", before="forget(request)")
    yield Call("Start", "request", "started(thread, 1, request)")
    yield Call("Startall", "length requests", "started(thread, length, requests)")


def _point_to_point() -> Iterator[Call]:
    envelope = f"{_BUFFER} peer tag comm"
    for send in ("Send", "Bsend", "Rsend", "Ssend"):
        yield Call(send, envelope, _MESSAGE)
        yield Call(f"I{send.lower()}", f"{envelope} request", _MESSAGE)
        yield Call(f"{send}_init", f"{envelope} request", f"persistent(request, {_MESSAGE})")
    yield Call("Recv", f"{envelope} status", _RECEIVED)
    yield Call("Irecv", f"{envelope} request", "posted(thread, request, peer)")
    yield Call("Recv_init", f"{envelope} request", "persistent_receive(request)")
    yield Call("Mrecv", f"{_BUFFER} matched status", _RECEIVED)
    yield Call("Imrecv", f"{_BUFFER} matched request", "posted(thread, request, 0)")
    for name, receiving in (("Sendrecv", _IN), ("Sendrecv_replace", "")):
        both = f"{_BUFFER} peer tag {receiving} source recvtag comm"
        yield Call(name, f"{both} status", f"larger({_MESSAGE}, {_RECEIVED})")
        room = f"message({'recvcount, recvtype' if receiving else 'count, type'}, source)"
        yield Call(f"I{name.lower()}", f"{both} request", f"exchanged({_MESSAGE}, {room})")
    partitioned = "buffer partitions elements type peer tag comm info request"
    for name in ("Psend_init", "Precv_init"):
        size = "persistent(request, message(partitions * elements, type, peer))"
        yield Call(name, partitioned, size)


def _collectives() -> Iterator[Call]:
    """Yield the blocking collective operations."""
    yield Call("Barrier", "comm")
    yield Call("Bcast", f"{_BUFFER} root comm", "message(count, type, root)")
    yield Call("Reduce", f"sendbuf {_BUFFER} op root comm", "message(count, type, root)")
    for name in ("Allreduce", "Scan", "Exscan"):
        yield Call(name, f"sendbuf {_BUFFER} op comm", _DATA)
    shares = "sendbuf recvbuf counts type op comm"
    yield Call("Reduce_scatter", shares, "varying(own_group(comm), counts, type)")
    shares = f"sendbuf {_BUFFER} op comm"
    yield Call("Reduce_scatter_block", shares, "each(own_group(comm), count, type)")

    # Each kind of buffer has its parameters, and an expression for its bytes with {} for the peers.
    out = _OUT, "each({}, sendcount, sendtype)"
    out_v = _OUT_V, "varying({}, sendcounts, sendtype)"
    out_w = _OUT_W, "typed({}, sendcounts, sendtypes)"
    out_once = _OUT, "data(sendcount, sendtype)"
    into = _IN, "each({}, recvcount, recvtype)"
    into_v = _IN_V, "varying({}, recvcounts, recvtype)"
    into_w = _IN_W, "typed({}, recvcounts, recvtypes)"
    for name, (receiving, size) in {"Gather": into, "Gatherv": into_v}.items():
        size = f"is_root(root, comm) ? {size} : message(sendcount, sendtype, root)"
        yield Call(name, f"{_OUT} {receiving} root comm", size.format("group(comm)"))
    for name, (sending, size) in {"Scatter": out, "Scatterv": out_v}.items():
        size = f"is_root(root, comm) ? {size} : message(recvcount, recvtype, root)"
        yield Call(name, f"{sending} {_IN} root comm", size.format("group(comm)"))
    exchanges = {
        "Allgather": (out_once, into),
        "Allgatherv": (out_once, into_v),
        "Alltoall": (out, into),
        "Alltoallv": (out_v, into_v),
        "Alltoallw": (out_w, into_w),
    }
    for name, ((sending, sent), (receiving, received)) in exchanges.items():
        parameters = f"{sending} {receiving} comm"
        size = f"larger(is_in_place(sendbuf) ? 0 : {sent}, {received})"
        yield Call(name, parameters, size.replace("{}", "group(comm)"))
        size = f"larger({sent.format('destinations(comm)')}, {received.format('sources(comm)')})"
        yield Call(f"Neighbor_{name.lower()}", parameters, size)


def _collectives_in_every_form() -> Iterator[Call]:
    """Yield each collective operation in its blocking, nonblocking and persistent form."""
    for call in _collectives():
        yield call
        yield Call(f"I{call.name.lower()}", f"{call.parameters} request", call.moved_bytes)
        size = f"persistent(request, {call.moved_bytes})"
        yield Call(f"{call.name}_init", f"{call.parameters} info request", size)


def _one_sided() -> Iterator[Call]:
    fetching = f"origin origin_count origin_type {_BUFFER} {_TARGET} op win"
    transfers = {"Put": f"{_BUFFER} {_TARGET} win", "Get": f"{_BUFFER} {_TARGET} win"}
    transfers |= {"Accumulate": f"{_BUFFER} {_TARGET} op win", "Get_accumulate": fetching}
    for name, parameters in transfers.items():
        yield Call(name, parameters, _MESSAGE)
        yield Call(f"R{name.lower()}", f"{parameters} request", _MESSAGE)
    element = "message(1, type, peer)"
    yield Call("Fetch_and_op", "origin result type peer displacement op win", element)
    yield Call("Compare_and_swap", "origin compare result type peer displacement win", element)


def _input_and_output() -> Iterator[Call]:
    for place in ("", "_at", "_all", "_at_all", "_shared", "_ordered"):
        access = f"file {'offset' if '_at' in place else ''} {_BUFFER}"
        yield Call(f"File_read{place}", f"{access} status", _RECEIVED)
        yield Call(f"File_write{place}", f"{access} status", _DATA)
        if place != "_ordered":
            yield Call(f"File_iread{place}", f"{access} request", "posted_read(thread, request)")
            yield Call(f"File_iwrite{place}", f"{access} request", _DATA)
        if place.endswith(("_all", "_ordered")):
            yield Call(f"File_read{place}_begin", access)
            yield Call(f"File_read{place}_end", "file buffer status", _RECEIVED)
            yield Call(f"File_write{place}_begin", access, _DATA)
            yield Call(f"File_write{place}_end", "file buffer status")


def _others() -> Iterator[Call]:
    for arguments, names in _WITHOUT_DATA.items():
        parameters = " ".join(f"argument{place}" for place in range(arguments))
        yield from (Call(name, parameters) for name in names.split())
    yield Call("Pcontrol", "level text", before="journal_control(thread, level, text)")
    endings = {"Finalize": "", "Session_finalize": "session", "Abort": "comm code"}
    for name, parameters in endings.items():
        yield Call(name, parameters, before=f"journal_end(thread, {int(name != 'Abort')})")


def _prefixed(call: Call) -> Call:
    return call if call.name.startswith("MPIX_") else replace(call, name=f"MPI_{call.name}")


_GROUPS = _requests, _point_to_point, _collectives_in_every_form, _one_sided, _input_and_output
#: All wrapped functions. Polls come first, since their codes index an array of counts in C.
CALLS = tuple(_prefixed(call) for group in (_polls, *_GROUPS, _others) for call in group())
#: The pseudo-calls that end a burst where the phase or the part changes.
PHASE_END, PART_END = "(phase end)", "(part end)"
#: The pseudo-calls of the bursts that have the counts of other threads during an MPI call. The
#: second marks counts from which those of the calling thread could not be separated.
OTHER_THREADS, ALL_THREADS = "(other threads)", "(all threads)"
#: The functions that initialise MPI have no generated wrappers; native/preload.c defines them.
STARTING_CALLS = ("MPI_Init", "MPI_Init_thread", "MPI_Session_init")
ENDING_CALLS = ("MPI_Finalize", "MPI_Session_finalize")
#: A call's code in the logs is its index in this tuple.
CALL_NAMES = (PHASE_END, PART_END, *STARTING_CALLS, *(call.name for call in CALLS))
CALL_NAMES += (OTHER_THREADS, ALL_THREADS)
