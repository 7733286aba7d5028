import gzip
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from msl import MslError
from msl.calibration import read_log
from msl.calibration.collectives import name_collectives
from msl.topology.timings_file import STOCK_COLLECTIVES
from tools.benchmark_logs import log_text, row_pieces

TIMES = {1024: (20.5, 20.25), 1 << 20: (60.0, 61.0), 1 << 30: (12345.0, 12300.0)}
LOG = log_text("allreduce", TIMES)
TAGS = "[1,0]<stdout>:", "[prterun-a-7@1,0]<stdout>: ", "0: ", "  0: ", "[0] ", "host0 0: "
MESSAGE = "host0:41:77 [0] NCCL INFO Connected all rings\n"


@pytest.fixture
def read(tmp_path):
    def from_text(text):
        (tmp_path / "log").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_log(tmp_path / "log")

    return from_text


def times_of(run):
    return {row.size: tuple(t.time_us for t in row.timings.values()) for row in run.rows}


def facts(run):
    return run.test, run.library, run.gpus, [row._replace(line=0) for row in run.rows]


def resaved(text):
    plain = re.sub(r"(?m)^(\[1,\d+\]<stdout>:|0: )", "", text)
    lines = plain.splitlines(keepends=True)
    yield text.replace("\n", "\r\n")
    yield text.replace("\n", "\r\n").encode("utf-16")
    yield gzip.compress(text.encode("utf-8-sig"))
    yield re.sub(" +", "\t", plain)
    yield re.sub(r"(?m)^ +| +$", "", plain)
    yield "".join(f"\x1b[32m{line[:-1]}\x1b[0m\n\n" for line in lines)
    yield "".join(f"2026-01-02T03:04:{n % 60:02}.5Z {line}" for n, line in enumerate(lines))
    timing = r"( +[\d.]+ +[\d.]+ +[\d.]+ +(?:N/A|[\de-]+))"
    row = re.compile(rf"^( *\d+ +\d+ +[a-z].*?){timing}{timing} *$")
    for tag in TAGS:
        yield "".join(tag + row.sub(rf"\g<1>{tag}\g<2>{tag}\g<3>", line) for line in lines)
    yield "".join(row.sub(rf"\g<1>{MESSAGE}\g<2>{MESSAGE}\g<3>", line) for line in lines)


def test_every_published_log_gives_its_parse_in_every_saved_form(shared, read):
    logs = sorted((shared / "corpus/timings/logs").glob("*.log"))
    assert logs
    for path in logs:
        runs, expected = read_log(path), json.loads(path.with_suffix(".json").read_text())["runs"]
        for run, wanted in zip(runs, expected, strict=True):
            gpus, last = list(run.gpus.values()), run.rows[-1]
            truth = wanted.pop("truth")
            rows = [
                {"bytes": row.size, "count": row.elements}
                | {"out_of_place_us": row[-2].time_us, "out_of_place_wrong": row[-2].wrong}
                | {"in_place_us": row[-1].time_us, "in_place_wrong": row[-1].wrong}
                for row in run.rows
            ]
            assert wanted == {
                "test": run.test,
                "library": run.library,
                "ranks_listed": len(gpus),
                "hosts_listed": len({gpu.host for gpu in gpus}),
                "device": gpus[0].name if gpus else None,
                "type": last.type,
                "op": last.op,
                "root": last.root,
                "rows": rows,
            }
            assert [name for _, name in name_collectives([run], None, [])] == [truth["collective"]]
        for number, text in enumerate(resaved(path.read_text().expandtabs())):
            again = read(text)
            assert [facts(run)[:2] + facts(run)[3:] for run in again] == [
                facts(run)[:2] + facts(run)[3:] for run in runs
            ], (path.name, number)
            assert [run.gpus.keys() for run in again] == [run.gpus.keys() for run in runs]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(("", *TAGS)), st.lists(st.integers(0, 3), min_size=6, max_size=6))
def test_a_tag_or_a_message_can_land_between_the_pieces_of_a_row(read, tag, choices):
    breaks = iter(["", tag, MESSAGE + tag, f"\n{tag}other output 7\n{tag}"][n] for n in choices)
    text = "".join(tag + line for line in LOG.splitlines(keepends=True))
    for size, times in TIMES.items():
        first, second, third = pieces = row_pieces("allreduce", 8, size, times)
        text = text.replace("".join(pieces), first + next(breaks) + second + next(breaks) + third)
    [run] = read(text)
    assert (times_of(run), len(run.gpus), run.broken_lines) == (TIMES, 8, [])


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(LOG)))
def test_a_log_that_is_cut_short_gives_no_wrong_time(read, length):
    try:
        [run] = read(LOG[:length])
    except MslError as error:
        assert error.code == "bad-log" and length < LOG.index("1048576")
    else:
        assert times_of(run).items() <= TIMES.items()


@pytest.mark.parametrize(
    ("header", "row", "times"),
    [
        ("type time algbw busbw error time algbw busbw error", "9 1 1 0e+00 8 1 1 1e-02*", (9, 8)),
        ("type redop root time algbw busbw #wrong", "sum -1 9.5 1 1 0", (9.5,)),
        (
            "type redop root" + " time algbw busbw #wrong" * 2 + " timestamp",
            "sum -1 1.2e+07 0.00 0.00 0 8 inf -nan N/A 2026-01-02 03:04:05",
            (1.2e7, 8),
        ),
        (
            "type redop root" + " time algbw busbw #wrong i_min i_max i_p99 i_cv%" * 2,
            "sum -1 9 1 1 0 2 3 4 5 8 1 1 0 2 3 4 5",
            (9, 8),
        ),
    ],
)
def test_other_columns(read, header, row, times):
    [run] = read(f"# size count {header}\n 64 16 float {row}\n")
    assert times_of(run) == {64: times}


def test_a_run_that_died_does_not_lend_the_next_its_name(read):
    died = log_text("allgather", {}).partition("# Out")[0] + "64 2 float none -1 9.0 1 1 0\n"
    first, second = read(died + log_text("allreduce", TIMES, 4, is_named=False))
    assert (first.rows, first.broken_lines) == ([], [13])
    assert (second.test, len(second.gpus), times_of(second)) == (None, 4, TIMES)


def test_the_json_form(read):
    timing = {"time": 9.5, "alg_bw": 1.0, "bus_bw": 1.75, "nwrong": None}
    result = {"size": 64, "count": 16, "type": "float", "redop": "sum", "root": "    -1"}
    devices = [{"rank": rank, "hostname": f"h{rank}", "device_info": "X"} for rank in (0, 4)]
    report = {
        "args": ["./build/all_reduce_perf"],
        "nccl_version": 22902,
        "config": {"ngpus": 4, "devices": devices},
        "results": [result | {"out_of_place": None, "in_place": timing}],
    }
    listed = json.dumps([report, report], indent=1)
    for text in json.dumps(report) * 2, listed, f"```json\n// two runs\n{listed}\n```\n":
        run, _ = read(text)
        assert (run.test, run.library, len(run.gpus)) == ("all_reduce_perf", "NCCL 2.29.2", 8)
        assert (times_of(run), run.rows[0].root) == ({64: (9.5,)}, -1)
    for text in json.dumps(report)[:-9], '{"files": []}', '{"results": [3]}':
        with pytest.raises(MslError, match="JSON"):
            read(text)
    with pytest.raises(MslError, match=r"log:3: .* cut short"):
        read(f"\n{json.dumps(report)}\n{json.dumps(report)[:-9]}")


def test_the_executor_test_takes_its_slowest_rank(read):
    line = "Rank: {} Execution time: {} us, data size: {} bytes data type: float16 "
    calls = (1, 7.5, 64), (0, 7.25, 64), (0, 8.0, 64), (1, 8.5, 64), (0, 9.0, 128)
    [run] = read("".join(line.format(*call) for call in calls))
    assert [(row.size, row.in_place.time_us) for row in run.rows] == [
        (64, 7.5),
        (64, 8.5),
        (128, 9),
    ]
    [run] = read("Rank 1: 4096 bytes 1.5e+01 us\nRank 0: 4096 bytes 14 us\n")
    assert (times_of(run), len(run.gpus)) == ({4096: (15, 15)}, 2)


@pytest.mark.parametrize("collective", STOCK_COLLECTIVES)
def test_the_columns_name_the_collective_or_the_error_says_what_is_open(read, collective):
    runs = read(log_text(collective, TIMES, is_named=False))
    if collective in ("gather", "scatter"):
        with pytest.raises(MslError, match="gather or scatter"):
            list(name_collectives(runs, None, []))
    else:
        found = []
        assert list(name_collectives(runs, None, found)) == [(runs[0], collective)]
        assert [each.code for each in found] == ["inferred"]
    assert list(name_collectives(runs, collective, [])) == [(runs[0], collective)]
    with pytest.raises(MslError, match="--collective says"):
        list(name_collectives(runs, "broadcast" if collective == "reduce" else "reduce", []))
