"""Reading a job's calls from NCCL's log."""

import gzip
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from msl.tuner.call_log import SEND_OR_RECEIVE, LoggedCall, read_call_logs
from tests.support.language import refused
from tests.tuner.conftest import logged

SUM = LoggedCall("allreduce", 2, 4096, "float32", 4, "sum", True, None)


def read(text, encoding="utf-8"):
    Path("job.log").write_bytes(text.encode(encoding))
    return read_call_logs(["job.log"], 4)


@pytest.mark.parametrize(
    ("line", "call"),
    [
        (logged(), SUM),
        (logged(receive=0x9000, op=4), SUM._replace(inplace=False, operator="avg")),
        (logged(datatype=9), SUM._replace(size=2048, type="bfloat16", element_bytes=2)),
        (
            logged("ReduceScatter", receive=0x8000),
            SUM._replace(collective="reduce_scatter", size=8192),
        ),
        (
            logged("AllGather", count=6, datatype=0, send=0x7006),
            LoggedCall("allgather", 2, 12, None, 2, None, True, None),
        ),
        (
            logged("AllGather", send=0x9000),
            LoggedCall("allgather", 2, 8192, "float32", 4, None, False, None),
        ),
        (logged("Broadcast"), SUM._replace(collective="broadcast", operator=None, root=0)),
        (logged("Recv"), SUM._replace(collective=SEND_OR_RECEIVE, operator=None)),
        (logged("mscclFuncAllReduce").replace(" count", " acc (nil) count"), SUM),
    ],
)
def test_a_line_gives_all_that_a_runtime_looks_at(workdir, line, call):
    assert read(line).counts == {call: 1}


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    tag=st.sampled_from(["", "[rank3]: ", "12: ", "[1,0]<stdout>:", "\x1b[36m(Worker)\x1b[0m "]),
    end=st.sampled_from(["\n", "\r\n", "\nloss 0.5\n", ""]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    calls=st.integers(1, 5),
)
def test_a_log_reads_the_same_however_it_was_saved(workdir, tag, end, encoding, calls):
    assert read((tag + logged().rstrip() + end) * calls, encoding) == ({SUM: calls}, [])


def test_the_logs_of_several_processes_add_up(workdir):
    Path("0.log").write_text(logged())
    Path("1.log.gz").write_bytes(gzip.compress(2 * logged().encode()))
    assert read_call_logs(["0.log", "1.log.gz", "0.log", "./0.log"], 4).counts == {SUM: 3}


def test_a_cut_line_is_left_out_with_a_warning(workdir):
    counts, [warning] = read(logged() + logged(count=123456).partition("456")[0])
    assert (counts, warning.code) == ({SUM: 1}, "damaged-log")
    assert "the first is line 2" in warning.message


def test_a_log_without_usable_calls_is_an_error(workdir):
    with refused("no-calls", "NCCL_DEBUG_SUBSYS=COLL"):
        read("node1:41:41 [0] NCCL INFO Init COMPLETE\n")
    with refused("bad-log", "datatype 77"):
        read(logged(datatype=77))


def test_the_lines_of_other_releases_and_other_messages(workdir):
    """RCCL adds a task and a rank, and names calls that a file or MSCCL++ serves otherwise."""
    line = logged().rstrip()
    of_rccl = f"{line} task 0 globalrank 1"
    lines = [
        f"[2026-01-02 03:04:05] {line}",
        of_rccl,
        of_rccl.replace("AllReduce", "mscclFuncAllReduce"),
        line.replace("AllReduce", "mscclpp_ncclAllReduce"),
        "a:1:1 [0] NCCL INFO AllReduce: 4096 Bytes -> Algo RING proto LL channel{Lo..Hi}={0..0}",
        "a:1:2 [0] NCCL WARN Unable to post incomplete proxy op chain 1..2 (opCount 7)",
    ]
    assert read("\n".join(lines)) == ({SUM: 4}, [])
    for name in "AlltoAll", "AllToAllPivot", "mscclFuncAllToAll":
        [call] = read(logged(name)).counts
        assert (call.collective, call.size) == ("alltoall", 8192)
