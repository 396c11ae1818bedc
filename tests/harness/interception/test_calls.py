"""The table of calls, against the headers and libraries of each MPI that is installed."""

import re
from pathlib import Path

import pytest

from solvemeter.harness.interception.calls import CALL_NAMES, CALLS, STARTING_CALLS
from solvemeter.harness.interception.write_wrappers import declared, symbols

from support.commands import execute
from support.programs import DEBIAN_MPIS, OWN_MPI

WRAPPED = {symbol: call for call in CALLS for symbol in symbols(call)}
# Those that neither communicate nor wait, by the standard.
LOCAL = re.compile(
    r"""MPI_(
    (T|Type|Group|Info|Op|Abi|Aint|Attr|Errhandler|Error|Keyval|Status|Add_error|Remove_error)_\w+
    | \w+_(f2c|c2f|toint|fromint|errhandler|keyval|attr|[gs]et_name|get_info|get_group)
    | (Get_(address|count|elements|hw|library|processor|version)|Pack|Unpack|Grequest)\w*
    | (Cart_(coords|get|map|rank|shift)|Graph_(get|map|neighbors)|Dist_graph_neighbors)\w*
    | Comm_(attach_buffer|compare|get_parent|group|rank|remote_group|remote_size|size|test_inter)
    | File_get_(amode|atomicity|byte_offset|position|type_extent|view)
    | Session_(attach_buffer|get_\w+|set_info) | Win_(attach|detach|shared_query)
    | Address|Alloc_mem|Free_mem|Buffer_attach|Cartdim_get|Graphdims_get|Dims_create|Topo_test
    | Open_port|Close_port|Finalized|Initialized|Is_thread_main|Query_thread|Reduce_local
    | Register_datarep|Test_cancelled|Wtick|Wtime
    )(_c)?""",
    re.VERBOSE,
)
mpis = pytest.mark.parametrize("mpi", [OWN_MPI, *DEBIAN_MPIS], ids=str)


def test_every_call_has_one_code():
    real = [name for name in CALL_NAMES if not name.startswith("(")]
    assert sorted(real) == sorted([*STARTING_CALLS, *(call.name for call in CALLS)])


@mpis
def test_every_function_that_is_exported_is_wrapped_or_local(mpi):
    Path("empty.c").write_text("#include <mpi.h>\nint main() { return MPI_Finalize(); }")
    loaded = execute("ldd", mpi.build(Path("empty.c"))).stdout
    library = re.search(r"libmpi(?:ch)?\.so\S* => (\S+)", loaded)[1]
    exported = re.findall(r" P(MPI_[A-Z][a-z_]\w*)", execute("nm", "-D", library).stdout)
    assert len(exported) > 400
    known = {*WRAPPED, *STARTING_CALLS}
    assert [name for name in exported if name not in known and not LOCAL.fullmatch(name)] == []


@mpis
def test_each_wrapper_has_the_parameters_of_its_prototype(mpi):
    Path("empty.c").write_text("#include <mpi.h>")
    header = execute(mpi.program("mpicc"), "-E", "empty.c").stdout
    prototypes = dict(re.findall(r"\bint\s+(MPIX?_\w+)\s*\(([^)]*)\)", header))
    assert len(prototypes.keys() & WRAPPED.keys()) > 180
    for symbol in prototypes.keys() & WRAPPED.keys():
        theirs = [" ".join(p.split()) for p in prototypes[symbol].split(",") if p != "void"]
        for name, their in zip(WRAPPED[symbol].parameters.split(), theirs, strict=True):
            ours = declared(name, symbol.endswith("_c")).replace("int64_t", "MPI_Count")
            if not ours.startswith("Word"):
                kind = ours.removeprefix("const ").split()[0], "*" in ours
                their_kind = their.removeprefix("const ").split()[0], bool({*their} & {*"*["})
                assert kind == their_kind, (symbol, name)
            elif re.search("type|comm|request|status", name):
                assert name.removesuffix("es")[-4:].strip("s") in their.lower(), (symbol, name)
