"""The table of MPI functions that end a burst: all that can communicate or wait.

The build generates the C wrappers from this table, so this module imports nothing of solvemeter.
The C expressions in it call the helpers of sizes.h, contexts.h, transfers.h and requests.h in
native/.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Call:
    """An MPI function to intercept, with the fragments of C that its wrapper needs."""

    name: str
    #: The names of the parameters, separated by spaces. A name determines its C type.
    parameters: str
    #: An expression for the call's bytes: the larger of what the rank sends and what it receives.
    #: It also logs the call's transfers, and is evaluated only if the call has succeeded.
    moved_bytes: str = "0"
    #: For a poll such as MPI_Test, an expression that is true if the call found something.
    found: str = ""
    #: For a call that completes requests, expressions for their number and their indices.
    completes: str = ""
    #: A statement to run before the MPI function.
    before: str = ""
    #: A statement to run first of all, even if the call is not recorded.
    always: str = ""


_BUFFER = "buffer count type"
_OUT, _IN = "sendbuf sendcount sendtype", "recvbuf recvcount recvtype"
_OUT_V, _IN_V = "sendbuf sendcounts sdispls sendtype", "recvbuf recvcounts rdispls recvtype"
_OUT_W, _IN_W = "sendbuf sendcounts sdispls sendtypes", "recvbuf recvcounts rdispls recvtypes"
_TARGET = "peer displacement target_count target_type"
_MESSAGE, _DATA = "message(count, type, peer)", "data(count, type)"
_RECEIVED, _OF_COMM = "received(status)", "context_of_communicator(comm)"
_PROBED = "probed(thread, matched, comm, status)"

# The functions that neither move the program's data nor are logged as collective operations, by
# their number of arguments.
_WITHOUT_TRANSFER = {
    0: "Buffer_flush",
    1: """Buffer_iflush Comm_flush_buffer Session_flush_buffer Win_complete Win_flush_all
        Win_flush_local_all Win_sync Win_unlock_all Win_wait MPIX_Comm_revoke""",
    2: """Buffer_detach Comm_iflush_buffer Comm_join Comm_set_info File_delete
        File_get_position_shared File_get_size File_set_info Pready Session_iflush_buffer Win_flush
        Win_flush_local Win_lock_all Win_set_info Win_unlock""",
    3: """Comm_detach_buffer File_seek Lookup_name Pready_list Pready_range Publish_name
        Session_detach_buffer Unpublish_name Win_post Win_start MPIX_Comm_iagree
        MPIX_Comm_ishrink""",
    4: "Probe Win_lock",
    5: "Comm_accept Comm_connect",
    8: "Comm_spawn",
    9: "Comm_spawn_multiple",
}
# The functions that create a communicator, by their number of arguments. The first kind is
# collective over the communicator that is its first argument, and the second over the new one.
_SPLITTING = {
    3: "Cart_sub Comm_create Intercomm_merge",
    4: "Comm_split",
    5: "Comm_split_type",
    6: "Cart_create Graph_create",
    9: "Dist_graph_create",
    10: "Dist_graph_create_adjacent",
}
_JOINING = {
    2: "MPIX_Comm_shrink",
    4: "Comm_create_group",
    5: "Comm_create_from_group",
    6: "Intercomm_create",
    8: "Intercomm_create_from_groups",
}
_OWN_BLOCK = "data(recvcounts[rank_in(comm)], recvtype)"
# The bytes that stay on the rank, in the collective operations whose ranks may have unequal parts.
_OWN_BYTES = {
    "Gatherv": f"is_root(root, comm) ? {_OWN_BLOCK} : 0",
    "Scatterv": "is_root(root, comm) ? data(sendcounts[root], sendtype) : 0",
    "Allgatherv": _OWN_BLOCK,
    "Alltoallv": _OWN_BLOCK,
    "Alltoallw": "data(recvcounts[rank_in(comm)], handle_at(recvtypes, rank_in(comm)))",
}


def _unnamed(count: int) -> str:
    """Return the names for parameters that a wrapper only passes on."""
    return " ".join(f"argument{place}" for place in range(count))


def _collective(name: str, context: str, size: str = "0", root: str = "", flags: str = "0") -> str:
    """Return an expression for a rank's share in the collective operation `name`."""
    code = f"CODE_{name if name.startswith('MPIX_') else f'MPI_{name}'}"
    return f"collective({context}, {code}, {root or 'NO_ROOT'}, {size}, {flags})"


def _meeting(name: str, parameters: str, context: str, size: str = "0", before: str = "") -> Call:
    """Return a blocking call that all members of a context make together."""
    return Call(
        name, parameters, f"blocking(thread, {_collective(name, context, size)})", before=before
    )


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
    yield Call("Improbe", "peer tag comm flag matched status", _PROBED, found="*flag")
    yield Call("Parrived", "handle partition flag", found="*flag")
    yield Call("Win_test", "win flag", found="*flag")


def _requests() -> Iterator[Call]:
    yield Call("Wait", "request status", completes="1, NULL")
    yield Call("Waitall", "length requests statuses", completes="length, NULL")
    yield Call("Waitany", "length requests index status", completes="*index >= 0, index")
    yield Call("Waitsome", "length requests done indices statuses", completes="*done, indices")
    yield Call("Request_free", "request", before="forget(request)")
    yield Call("Cancel", "request", always="has_cancelled = true")
    yield Call("Start", "request", "started(thread, 1, request)")
    yield Call("Startall", "length requests", "started(thread, length, requests)")


def _point_to_point() -> Iterator[Call]:
    envelope = f"{_BUFFER} peer tag comm"
    for name in ("Send", "Bsend", "Rsend", "Ssend"):
        flags = "IS_SYNCHRONOUS" if name == "Ssend" else "0"
        send = f"sending(comm, peer, tag, count, type, {flags})"
        yield Call(name, envelope, f"blocking(thread, {send})")
        size = f"nonblocking(thread, request, {send})"
        yield Call(f"I{name.lower()}", f"{envelope} request", size)
        yield Call(f"{name}_init", f"{envelope} request", f"persistent(request, {send})")
    receive = "receiving(comm, peer, tag, count, type)"
    yield Call("Recv", f"{envelope} status", f"blocking(thread, arrived({receive}, status))")
    yield Call("Irecv", f"{envelope} request", f"nonblocking(thread, request, {receive})")
    yield Call("Recv_init", f"{envelope} request", f"persistent(request, {receive})")

    yield Call("Mprobe", "peer tag comm matched status", _PROBED)
    taking = "Transfer receive = take_probed(matched)"
    size = "finish_probed(thread, receive, status)"
    yield Call("Mrecv", f"{_BUFFER} matched status", size, before=taking)
    size = "post_probed(thread, request, receive)"
    yield Call("Imrecv", f"{_BUFFER} matched request", size, before=taking)

    send = "sending(comm, peer, tag, count, type, 0)"
    for name, incoming in (("Sendrecv", _IN), ("Sendrecv_replace", "")):
        both = f"{_BUFFER} peer tag {incoming} source recvtag comm"
        room = "recvcount, recvtype" if incoming else "count, type"
        receive = f"receiving(comm, source, recvtag, {room})"
        size = f"larger(blocking(thread, {send}), blocking(thread, arrived({receive}, status)))"
        yield Call(name, f"{both} status", size)
        size = f"exchanged(thread, request, {send}, {receive}, message({room}, source))"
        yield Call(f"I{name.lower()}", f"{both} request", size)

    partitioned = "buffer partitions elements type peer tag comm info request"
    whole = "comm, peer, tag, partitions * elements, type"
    yield Call("Psend_init", partitioned, f"persistent(request, sending({whole}, 0))")
    receive = f"of_size(receiving({whole}), data(partitions * elements, type))"
    yield Call("Precv_init", partitioned, f"persistent(request, {receive})")


def _collectives() -> Iterator[Call]:
    """Yield the blocking collective operations, with only their bytes and no logging."""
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
        names = call.parameters.split()
        root = "rooted(root)" if "root" in names else ""
        # A process that passes MPI_PROC_NULL as the root may pass an invalid type.
        has_type = "root != mpi.proc_null" if call.name == "Bcast" else ""
        flags = f"{has_type} ? packing(count, type) : 0" if has_type else "0"
        share = _collective(call.name, _OF_COMM, call.moved_bytes, root, flags)
        if own := _OWN_BYTES.get(call.name):
            share = f"keeping({share}, is_inter(comm) ? 0 : {own})"
        yield Call(call.name, call.parameters, f"blocking(thread, {share})")
        size = f"nonblocking(thread, request, {share})"
        yield Call(f"I{call.name.lower()}", f"{call.parameters} request", size)
        # Persistent operations may be started in any order, so each has a context of its own.
        size = f"persistent(request, {share.replace(_OF_COMM, 'new_operation(comm)')})"
        yield Call(f"{call.name}_init", f"{call.parameters} info request", size)


def _communicators() -> Iterator[Call]:
    """Yield the functions that create or free a communicator, or agree on one."""
    context = f"(new_communicator(created), {_OF_COMM})"
    for count, names in _SPLITTING.items():
        parameters = f"comm {_unnamed(count - 2)} created"
        yield from (_meeting(name, parameters, context) for name in names.split())
    for count, name in _JOINING.items():
        yield _meeting(name, f"{_unnamed(count - 1)} created", "new_communicator(created)")
    context = f"(new_duplicate(comm, created), {_OF_COMM})"
    for suffix, info in (("", ""), ("_with_info", "info")):
        yield _meeting(f"Comm_dup{suffix}", f"comm {info} created", context)
        size = f"nonblocking(thread, request, {_collective(f'Comm_dup{suffix}', context)})"
        yield Call(f"Comm_idup{suffix}", f"comm {info} created request", size)
    for name in ("Comm_free", "Comm_disconnect"):
        yield Call(name, "freed", always="forget_communicator(freed)")
    yield _meeting("MPIX_Comm_agree", "comm agreed", _OF_COMM)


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
    creators = {"Win_create": "base size unit info comm", "Win_create_dynamic": "info comm"}
    creators |= dict.fromkeys(("Win_allocate", "Win_allocate_shared"), "size unit info comm base")
    for name, parameters in creators.items():
        yield _meeting(name, f"{parameters} created", "new_window(comm, created)")
    yield _meeting("Win_fence", "assertion win", "context_of_window(win)")
    remembering = "Word win = freed ? handle_at(freed, 0) : 0"
    yield _meeting("Win_free", "freed", "context_of_window(win)", before=remembering)


def _input_and_output() -> Iterator[Call]:
    of_file = "context_of_file(file)"
    reading = "nonblocking(thread, request, (Transfer){.kind = FILE_READ})"
    for place in ("", "_at", "_all", "_at_all", "_shared", "_ordered"):
        access = f"file {'offset' if '_at' in place else ''} {_BUFFER}"
        is_collective = place.endswith(("_all", "_ordered"))
        for name, size in ((f"File_read{place}", _RECEIVED), (f"File_write{place}", _DATA)):
            if is_collective:
                yield _meeting(name, f"{access} status", of_file, size)
            else:
                yield Call(name, f"{access} status", size)
        if place != "_ordered":
            yield Call(f"File_iread{place}", f"{access} request", reading)
            yield Call(f"File_iwrite{place}", f"{access} request", _DATA)
        if is_collective:
            yield Call(f"File_read{place}_begin", access)
            yield Call(f"File_read{place}_end", "file buffer status", _RECEIVED)
            yield Call(f"File_write{place}_begin", access, _DATA)
            yield Call(f"File_write{place}_end", "file buffer status")
    yield _meeting("File_open", "comm path mode info created", "new_file(comm, created)")
    yield _meeting("File_close", "freed", of_file, before="Word file = freed ? *(Word *)freed : 0")
    others = {0: "sync", 1: "preallocate set_atomicity set_size", 2: "seek_shared", 5: "set_view"}
    for count, names in others.items():
        parameters = f"file {_unnamed(count)}"
        yield from (_meeting(f"File_{name}", parameters, of_file) for name in names.split())


def _others() -> Iterator[Call]:
    for count, names in _WITHOUT_TRANSFER.items():
        yield from (Call(name, _unnamed(count)) for name in names.split())
    yield Call("Pcontrol", "level text", before="journal_control(thread, level, text)")
    endings = {"Finalize": "", "Session_finalize": "session", "Abort": "comm code"}
    for name, parameters in endings.items():
        yield Call(name, parameters, before=f"journal_end(thread, {int(name != 'Abort')})")


def _prefixed(call: Call) -> Call:
    return call if call.name.startswith("MPIX_") else replace(call, name=f"MPI_{call.name}")


_GROUPS = _polls, _requests, _point_to_point, _collectives_in_every_form, _communicators
_FURTHER_GROUPS = _one_sided, _input_and_output, _others
#: All wrapped functions.
CALLS = tuple(_prefixed(call) for group in (*_GROUPS, *_FURTHER_GROUPS) for call in group())
#: The pseudo-calls that end a burst where the phase or the part changes.
PHASE_END, PART_END = "(phase end)", "(part end)"
#: The pseudo-calls of the bursts that have the counts of other threads during an MPI call. The
#: second marks counts from which those of the calling thread could not be separated.
OTHER_THREADS, ALL_THREADS = "(other threads)", "(all threads)"
#: The functions that initialise MPI have no generated wrappers; native/preload.c defines them.
STARTING_CALLS = ("MPI_Init", "MPI_Init_thread", "MPI_Session_init")
ENDING_CALLS = ("MPI_Finalize", "MPI_Session_finalize")
#: A call's code in the logs is its index in this tuple. Stored spools have these codes, so a new
#: call goes at the end of codes.txt.
CALL_NAMES = tuple(Path(__file__).with_name("codes.txt").read_text().splitlines())
#: The start of the name of every function of MPI's file I/O, and the codes of those functions.
FILE_CALLS = "MPI_File_"
FILE_CODES = [code for code, name in enumerate(CALL_NAMES) if name.startswith(FILE_CALLS)]
