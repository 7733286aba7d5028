import copy
import json
from dataclasses import astuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl.backends.mscclpp.reader import read_plan
from msl.backends.mscclpp.verifier.verify import PlanVerifier
from msl.diagnostics import MslError
from msl.support.json_text import MAX_FILE_BYTES
from tests.backends.mscclpp import plans
from tests.backends.mscclpp.plans import NOP, barrier, move, pipeline, plan, sync

GOOD = plans.zero_copy_allgather()
TEXT = json.dumps(GOOD, indent=2)
OPS = "gpus", 1, "threadblocks", 0, "ops"
DELETE = object()


def changed(document, path, value):
    document = copy.deepcopy(document)
    parent = document
    for key in path[:-1]:
        parent = parent[key]
    if value is DELETE:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return document


def paths(value, prefix=()):
    members = value.items() if isinstance(value, dict) else enumerate(value)
    for key, member in members:
        yield *prefix, key
        if isinstance(member, dict | list):
            yield from paths(member, (*prefix, key))


def only_error(document):
    (finding,) = [f for f in plans.verifier(document).findings() if f.is_fault]
    return finding.diagnostic


@pytest.mark.parametrize(
    ("data", "code", "line", "words"),
    [
        (b"", "not-json", 1, "ends before"),
        (b'{\n"name": "a\nb"}', "not-json", 2, "control character"),
        (b'{\n"gpus": [\n1,]}', "not-json", 3, "expecting value"),
        (b'{"gpus": []}\n\nmore', "not-json", 3, "extra data"),
        (b'{"name": "NaN",\n"gpus": NaN}', "not-json", 2, "not finite"),
        (b'{"a": 1.5,\n"b": 1e999}', "not-json", 2, "not finite"),
        (b'{"a": "\\ud83d\\ude00 \\\\ud800",\n"b": "\\ud800"}', "not-json", 2, "half of a"),
        ('{"gpus": []}'.encode("utf-16-le"), "not-json", 1, "reads only UTF-8"),
        (b"[1,\n" + b"9" * 5000 + b"]", "not-json", 2, "too long"),
        (b'["[[",\n' + b"[" * 100_000, "not-json", 2, "too deeply"),
        (b'{\n"name": "\xff"}', "not-json", 2, "UTF-8"),
        (TEXT.encode("utf-16"), "not-json", 1, "UTF-8"),
        (b"\n[]", "not-plan", 2, "list `gpus`"),
        (b'{\n"gpus": 3}', "not-plan", 2, "list `gpus`"),
        (b'{"gpus": []}', "not-plan", 1, "0 entries"),
        (b'{"gpus": [{"inputChunks": 1}]}', "not-plan", 1, "0.7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_that_is_no_plan(data, code, line, words):
    with pytest.raises(MslError, match=words) as raised:
        read_plan(data, "plan.json")
    assert (raised.value.code, raised.value.diagnostics[0].site.line) == (code, line)


def test_an_oversized_file_is_not_parsed():
    with pytest.raises(MslError, match="over the 64 MiB"):
        read_plan(bytes(MAX_FILE_BYTES + 1), "plan.json")


@given(st.integers(0, len(TEXT) - 1))
def test_a_truncated_file_is_an_error_at_its_last_line(length):
    with pytest.raises(MslError) as raised:
        read_plan(TEXT[:length].encode(), "plan.json")
    assert raised.value.code == "not-json"
    assert raised.value.diagnostics[0].site.line == TEXT[:length].count("\n") + 1


def test_a_bom_and_crlf_change_nothing():
    text = json.dumps(changed(GOOD, (*OPS, 2, "name"), "sync"), indent=2)
    saved = b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    assert read_plan(saved, "p").faults == read_plan(text.encode(), "p").faults != []


@given(st.sampled_from(list(paths(GOOD))), st.sampled_from([None, 0, 3]))
def test_the_line_of_any_value(path, indent):
    text = json.dumps(changed(GOOD, path, 'marked "[{'), indent=indent)
    if path != ("gpus",):
        line = text[: text.index("marked")].count("\n") + 1
        assert read_plan(text.encode(), "p").line_of(path) == line


def test_the_last_of_two_equal_keys_counts():
    text = TEXT[:-1] + ', "inplace":\n7}'
    (finding,) = read_plan(text.encode(), "p").faults
    assert finding.diagnostic.site.line == text.count("\n") + 1


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("name",), DELETE, "`name` is missing"),
        (("inplace",), 1, "true or false, not 1"),
        (("min_message_size",), 1 << 31, "2,147,483,647"),
        (("max_message_size",), 16, "admits no call"),
        (("num_threads_per_block",), 2048, "1,024"),
        (("buffer_alignment",), 8, "multiple of 16"),
        (("gpus", 1, "id"), 0, "must be 1, not 0"),
        (("gpus", 1, "output_chunks"), 0, "divides by it"),
        (("gpus", 1, "output_chunks"), 3, "do not fit allgather"),
        (("gpus", 1, "channels", 0, "connected_to", 0), 2, "only 2 ranks"),
        (("gpus", 1, "remote_buffers", 0, "access_channel_types"), ["port"], "lack memory"),
        (OPS, [NOP] * 65, "room for 64"),
        (OPS, [pipeline(16, *[NOP] * 64)], "65 operations"),
        (OPS, [pipeline(16, pipeline(16))], "pipeline in a pipeline"),
        ((*OPS, 0, "channel_ids"), [0] * 9, "room for 8"),
        ((*OPS, 0, "channel_ids", 0), 1, "only 1 memory channels"),
        ((*OPS, 3, "name"), "glre", 'not "glre"'),
        ((*OPS, 3, "name"), "copy", "must be a local span"),
        ((*OPS, 3, "name"), "ppkt", "must be in scratch"),
        ((*OPS, 3, "src_buff"), [], "0 spans"),
        ((*OPS, 3, "barrier_id"), 0, "does not belong"),
        ((*OPS, 3, "dst_buff", 0, "index"), 2, "which has 32 bytes"),
        ((*OPS, 3, "src_buff", 0, "size"), 10**30, "must be an integer"),
        ((*OPS, 3, "tbg_info"), {"tb_id": 2, "tbg_size": 2}, "from 0 to 1"),
    ],
)
def test_what_the_loader_rejects_or_misreads(path, value, words):
    error = only_error(changed(GOOD, path, value))
    assert error.code == "load"
    assert words in error.message


@pytest.mark.parametrize(
    ("blocks", "header", "words"),
    [
        ([[barrier(2)]] * 3, {}, "used by 3"),
        ([[pipeline(16, move("copy", "i0", "o0"))]], {"max_message_size": 1 << 21}, "65,535"),
        ([[pipeline(24, move("copy", "i0", "o0"))]], {}, "multiple of 16"),
        ([[pipeline(64, move("copy", "i0", "o0", (0, 2)))]], {}, "underflows"),
        ([[sync("signal", 0, 0, 0)]], {"num_threads_per_block": 2}, "needs a thread"),
        ([[move("rre", "i0 i0@0", "o0", via="port")]], {}, "memory channels only"),
        ([[move("cpkt", "i0", "s0")]], {}, "which has 8 bytes"),
        ([[move("copy", "i0", "s200")]], {"reuse_resources": True}, "reaches bytes"),
    ],
)
def test_rules_that_the_executor_does_not_check(blocks, header, words):
    findings = plans.verifier(plan("test", 1, (1, 1, 1), lambda _: blocks, **header)).findings()
    assert findings[0].code == "load"
    assert words in findings[0].diagnostic.message


def test_members_of_a_switch_group_must_all_list_it():
    document = plan("test", 2, (1, 1, 0), lambda r: [[move("gstore", "i0", "o0@*")] if r else []])
    assert "set-up hangs" in only_error(document).message


def test_a_file_that_is_wrong_all_over_gets_few_findings():
    document = plan("test", 64, (1, 1, 0), lambda _: [[{"name": "?"}] * 60])
    assert len(plans.verifier(document).findings()) == 20


SAMPLES = [GOOD, plans.staged_pull(2), plans.hierarchical_packets(2, 2, 2)]
PLACES = [(number, path) for number, sample in enumerate(SAMPLES) for path in paths(sample)]
VALUES = [
    DELETE,
    None,
    True,
    -1,
    0,
    1,
    2,
    17,
    2**31 - 1,
    2**64,
    1.5,
    1e308,
    "",
    "s",
    "port",
    [],
    {},
]


@settings(max_examples=300)
@given(st.sampled_from(PLACES), st.sampled_from(VALUES))
def test_any_value_anywhere_is_verified_without_a_crash(place, value):
    data = json.dumps(changed(SAMPLES[place[0]], place[1], value)).encode()
    try:
        findings = PlanVerifier(read_plan(data, "plan.json")).findings()
    except MslError as error:
        assert error.code == "not-plan"
    else:
        assert all(finding.diagnostic.site.file == "plan.json" for finding in findings)


class TestSlicesOfOneOperation:
    """They are read once, which must hide no difference between them."""

    @staticmethod
    def read(peers, change=lambda span: None):
        def blocks(rank):
            return [[plans.move("put", "i0", f"s1@{p}", (n, 2))] for n, p in enumerate(peers)]

        document = plans.plan("custom", 3, (1, 1, 2), blocks)
        change(document["gpus"][0]["threadblocks"][1]["ops"][0]["dst_buff"][0])
        return plans.verifier(document).plan

    def test_they_share_their_spans_and_keep_their_slices(self):
        plan = self.read([1, 1])
        first, second = plan.operations[:2]
        assert first.operands is second.operands
        assert (first.slice_index, second.slice_index) == (0, 1)
        assert [operation.rank for operation in plan.unlike_data_operations] == [0, 1, 2]

    def test_the_same_text_can_name_another_peer(self):
        first, second = self.read([1, 2]).operations[:2]
        assert (first.destinations[0].ranks, second.destinations[0].ranks) == ((1,), (2,))

    def test_true_is_not_one(self):
        [fault] = self.read([1, 1], lambda span: span.update(index=True)).faults
        assert "not true" in fault.diagnostic.message

    INSTANCES = plans.plan(
        "custom",
        2,
        (1, 1, 2),
        lambda rank: [
            [
                move("put", "s0", f"s1@{1 - rank}", (n, 3), via="port", lane=n),
                NOP,
                sync("wait", 1 - rank, lane=n),
                move("gstore", "i0", "s0@*", (n, 3), via="switch"),
                barrier(3),
                plans.release(n),
            ]
            for n in range(3)
        ],
        semaphores=[0, 0, 0],
    )

    @given(
        st.sampled_from([p for p in paths(INSTANCES) if p[:3] == ("gpus", 0, "threadblocks")]),
        st.sampled_from([DELETE, None, 0, 1, 1.0, 2, 3, False, True, "o", "pipeline", [], {}]),
    )
    def test_they_are_read_as_if_each_stood_alone(self, path, value):
        def contents(name):
            text = json.dumps(changed(self.INSTANCES, path, value) | {"name": name})
            plan = read_plan(text.encode(), "plan.json")
            return plan.faults, list(map(astuple, plan.operations))

        assert contents("plan") == contents("true")  # that word keeps the reader from comparing
