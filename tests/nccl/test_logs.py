import random
import re
import warnings
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl.diagnostics import MslError
from msl.nccl.communicator import Communicator
from msl.nccl.graphs import NcclChannel, joined_ring, joined_tree
from msl.nccl.machine import Machine, with_node_ranks
from tests.nccl.log_writer import RELEASES, interleaved, log_text, rank_lines
from tests.nccl.machines import machine

TAGS = [
    "[1,{rank}]<stdout>:",
    "{rank}: ",
    "[default{rank}]:",
    "10.0.0.{rank}: ",
    "\x1b[36m(Worker pid=7{rank})\x1b[0m ",
    "2025-03-01T10:20:0{rank}.5Z ",
    "[2025-03-01 10:20:30] ",
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def from_text(text, version="2.19.3", **options):
        path = tmp_path_factory.getbasetemp() / "run.log"
        path.write_text(text)
        return Machine.from_log(path, version=version, **options)

    return from_text


def running(*orderings, **options):
    return Communicator(machine(*orderings, **options))


def assert_same(found, ran):
    assert found.node_ranks == ran.machine.node_ranks
    assert Communicator(found).channels == ran.channels


def on_nodes(*nodes):
    """A communicator whose nodes hold any ranks."""
    channels = tuple(
        NcclChannel(joined_ring(nodes), joined_tree(nodes, [1] * len(nodes), second))
        for second in (False, True)
    )
    base = machine([0, 1], nodes=len(nodes))
    return Communicator(replace(base, node_ranks=nodes, logged_channels=channels))


@pytest.mark.parametrize("release", RELEASES)
def test_every_release_gives_the_channels_and_plans_of_its_run(read, release):
    made = machine([1, 3, 0, 2], [0, 1, 2, 3], nodes=3, speedinter=12, typeinter="PHB")
    ran = Communicator(made, {"NCCL_MIN_NCHANNELS": "6", "NCCL_PROTO": "^LL"})
    found = read(log_text(ran, release))
    assert_same(found, ran)
    assert Communicator(found).candidates == ran.candidates
    assert (f"it is of NCCL {release}" in found.source) == (release != "2.19.3")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_log_saved_on_windows_is_read(script, encoding, newline):
    ran = running([1, 0], nodes=2)
    assert_same(Machine.from_log(script(log_text(ran), "run.log", encoding, newline)), ran)


@pytest.mark.parametrize("release", ["2.19.1", "2.19.3", "2.19.4"])
def test_releases_that_compute_alike_need_no_version(read, release):
    assert "may differ" not in read(log_text(running([0, 1]), release), version=None).source


@pytest.mark.parametrize(
    ("release", "dated"), [("2.14.3", "2.18 or earlier"), ("2.21.5", "2.20 or later")]
)
def test_other_releases_need_a_version_even_without_their_banner(read, release, dated):
    lines = rank_lines(running([0, 1]), release)
    for text, named in (interleaved(lines, release), release), (interleaved(lines, None), dated):
        with pytest.raises(MslError, match=rf'(?s)NCCL {named} is not emulated.*version="2.19.3"'):
            read(text, version=None)
        assert f"it is of NCCL {named}" in read(text).source
    with pytest.raises(MslError, match=f"NCCL {release} is not emulated"):
        read(interleaved(lines, release), version=release)


def test_what_a_log_does_not_tell_is_said(read):
    ran = running([2, 0, 1])
    text = interleaved(rank_lines(ran, with_graph=False), None)
    found = read(text + "node-0:100:200 [0] NCCL INFO CPU/0 (1/2/-1)\n", version=None)
    assert_same(found, ran)
    for remark in "names no version", "the default's are assumed", "although it shows amd CPUs":
        assert remark in found.source


def test_paths_and_channel_counts_of_later_releases_are_brought_within_the_emulated_one(read):
    ran = running([0, 1])
    ran.channels = ran.channels * 32
    found = read(log_text(ran, "2.27.7").replace("NVL/PIX", "C2C/P2C"))
    assert Communicator(found).channels == ran.channels[:32]
    assert (found.ring_graph.typeintra, found.ring_graph.typeinter) == ("PIX", "PXN")
    assert "of its 64 channels" in found.source


@pytest.mark.parametrize("tag", TAGS)
def test_launcher_tags_change_nothing(read, tag):
    ran = running([1, 0], nodes=2)
    lines = [[tag.format(rank=r) + x for x in own] for r, own in enumerate(rank_lines(ran))]
    assert_same(read(interleaved(lines)), ran)


@pytest.mark.parametrize("release", ["2.14.3", "2.19.3", "2.27.7"])
def test_joined_repeated_and_bare_lines_and_a_file_for_each_process_are_read(script, read, release):
    ran = running([1, 0], nodes=2)
    text = log_text(ran, release)
    assert_same(read(text.replace("\n", " ")), ran)
    assert_same(read(re.sub(r"(.*\n)", r"\1\1", text)), ran)
    assert_same(read(text + text), ran)
    assert_same(read(re.sub(r"node-\S+ \S+ ", "", text)), ran)
    assert_same(read(re.sub(r"(?m)^(.*Trees)", r"loading\1", text)), ran)
    files = [script("\n".join(own), f"{r}.log") for r, own in enumerate(rank_lines(ran, release))]
    assert_same(Machine.from_log(files, version="2.19.3"), ran)


@settings(max_examples=25)
@given(
    release=st.sampled_from(RELEASES),
    sizes=st.lists(st.integers(1, 4), min_size=2, max_size=5),
    same_pids=st.booleans(),
    with_connections=st.booleans(),
    shuffler=st.randoms(use_true_random=False),
)
def test_hosts_that_share_a_name_are_told_apart(
    read, release, sizes, same_pids, with_connections, shuffler
):
    ranks = iter(shuffler.sample(range(sum(sizes)), sum(sizes)))
    ran = on_nodes(*sorted(tuple(sorted(next(ranks) for _ in range(size))) for size in sizes))
    options = {"same_pids": same_pids, "with_connections": with_connections}
    found = read(log_text(ran, release, host="localhost", **options))
    assert_same(found, ran)
    assert "share a host name" in found.source


@pytest.mark.parametrize("nodes", [2, 3])
def test_hosts_of_one_name_and_one_gpu_each_are_told_apart_by_their_trees_alone(read, nodes):
    options = {"host": "ubuntu", "gpus": [(n, n) for n in range(nodes)], "with_connections": False}
    for ran in running([0], nodes=nodes, pattern=3), running(range(nodes), range(nodes)[::-1]):
        assert_same(read(log_text(ran, "2.14.3", **options)), ran)


@pytest.mark.parametrize("bracket", ["&gt;", r"\u003e"])
def test_a_log_from_a_web_page_or_from_docker_is_read(read, bracket):
    ran = running([1, 0], nodes=2)
    assert_same(read(log_text(ran).replace(">", bracket)), ran)


def with_lines(*lines):
    more = "".join(f"node-0:100:200 [0] NCCL INFO {line}\n" for line in lines)
    return log_text(running([0, 1]), "2.26.2") + more


def test_logged_settings_that_change_nothing_are_no_obstacle(read):
    asked = "NCCL_NVLS_ENABLE set by environment to 1."
    found = "2 coll channels, 2 collnet channels, 0 nvls channels, 2 p2p channels"
    algorithms = "NCCL_ALGO set by environment to Tree,PAT"
    communicator = Communicator(read(with_lines(asked, found, algorithms)))
    assert communicator.fastest("allreduce", 1 << 30).algorithm == "Tree"
    with pytest.raises(MslError, match="NVLS is not emulated"):
        Communicator(read(with_lines(asked)))


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("NCCL_TUNER_PLUGIN", "tuner.so", "is not emulated"),
        ("NCCL_ALGO", "allreduce:tree;broadcast:ring", "a list for each collective"),
    ],
)
def test_a_refused_setting_is_traced_to_the_log_and_can_be_unset(read, name, value, problem):
    found = read(with_lines(f"{name} set by environment to {value}"))
    with pytest.raises(MslError, match=f"(?s){problem}.*the log reports that setting"):
        Communicator(found)
    assert Communicator(found, {name: ""}).settings.algorithms is None


def test_an_nvlink_domain_of_several_hosts_is_one_node(read):
    ran = running(range(8))
    gpus = [divmod(rank, 4) for rank in range(8)]
    found = read(log_text(ran, "2.26.2", gpus=gpus, with_connections=False))
    assert_same(found, ran)
    assert "several hosts as one node" in found.source


@pytest.mark.parametrize("release", ["2.12.12", "2.19.3", "2.27.7"])
def test_connections_give_the_rings_that_are_too_long_to_print(read, release):
    ran = running([1, 3, 0, 2], nodes=11)
    assert_same(read(log_text(ran, release, with_graph=False)), ran)
    with pytest.warns(UserWarning, match=r"order of the GPUs of node \d"):
        assert_same(read(log_text(ran, release, with_graph=False, with_connections=False)), ran)


@pytest.mark.parametrize("release", ["2.14.3", "2.17.1", "2.19.3", "2.22.3", "2.23.4", "2.30.7"])
def test_the_groups_of_a_training_job_are_told_apart(read, release):
    """The world of 2x4 GPUs, then pairs within nodes, then groups across nodes."""
    world, pair, across = running([0, 2, 1, 3], nodes=2), running([1, 0]), running([0, 1], nodes=2)
    groups = [(world, range(8))]
    groups += [(pair, [first, first + 1]) for first in range(0, 8, 2)]
    groups += [(across, range(first, 8, 2)) for first in range(2)]
    streams = [[] for _ in range(8)]
    for color, (ran, ranks) in enumerate(groups):
        gpus, split = [divmod(rank, 4) for rank in ranks], ("0xa0", color) if color else None
        lines = rank_lines(ran, release, name=f"0xa{color}", gpus=gpus, split=split)
        for rank, own in zip(ranks, lines, strict=True):
            streams[rank] += own
    text = interleaved(streams, release)
    with pytest.raises(MslError, match=r"(?s)7 communicators.*1: 8 ranks"):
        read(text)
    by_size = {ran.machine.ranks: ran for ran, _ in groups}
    found = [read(text, communicator=number) for number in range(1, 8)]
    assert sorted(each.ranks for each in found) == [2, 2, 2, 2, 4, 4, 8]
    for each in found:
        assert_same(each, by_size[each.ranks])


def test_communicators_with_one_id_or_one_color_stay_apart(read):
    first, second = running([0, 1, 2]), running([2, 1, 0], [1, 2, 0])
    text = log_text(first) + log_text(second)
    assert_same(read(text, communicator=2), second)
    splits = [
        [
            before + after
            for before, after in zip(
                rank_lines(first, "2.27.7", name=f"0x{node}", host=f"host{node}"),
                rank_lines(ran, "2.27.7", name="0xc", host=f"host{node}", split=(f"0x{node}", 0)),
                strict=True,
            )
        ]
        for node, ran in enumerate([first, second])
    ]
    text = interleaved([*splits[0], *splits[1]], "2.27.7")
    found = [Communicator(read(text, communicator=n)).channels for n in range(1, 5)]
    assert sorted(found) == sorted([first.channels] * 3 + [second.channels])


def test_equal_communicators_need_no_choice(read):
    ran = running([1, 0])
    assert "2 communicators are alike" in read(log_text(ran) + log_text(ran, name="0xdef")).source


@pytest.mark.parametrize("release", ["2.14.3", "2.19.3", "2.27.7"])
@pytest.mark.parametrize(("nodes", "kept", "pattern"), [(2, 0, 1), (4, 1, 2), (7, 4, 3), (6, 0, 1)])
def test_one_nodes_log_gives_the_rest_with_a_warning(read, release, nodes, kept, pattern):
    ran = running([1, 3, 0, 2], [0, 1, 2, 3], nodes=nodes, pattern=pattern)
    lines = rank_lines(ran, release, with_graph=False)[4 * kept : 4 * kept + 4]
    with pytest.warns(UserWarning, match="that of the logged nodes is assumed"):
        found = read(interleaved(lines, release))
    assert_same(found, ran)
    assert "is assumed" in found.source


def test_ranks_dealt_to_the_nodes_in_turn_are_found_from_one_nodes_log(read):
    ran = Communicator(with_node_ranks(machine([0, 2, 1], nodes=2), [(0, 2, 4), (1, 3, 5)]))
    with pytest.warns(UserWarning, match="node 1"):
        assert_same(read(interleaved(rank_lines(ran)[::2])), ran)


def test_a_lost_or_cut_line_is_rebuilt_from_its_neighbours(read):
    ran = running(range(4), nodes=3)
    text = log_text(ran)
    for old, new in ("211 [1] NCCL INFO Trees", ""), ("[1] -1/-1/-1->3->2", "[1] -1/-"):
        assert old in text
        found = read(text.replace(old, new))
        assert_same(found, ran)
        assert "is rebuilt" in found.source


@settings(max_examples=25)
@given(
    release=st.sampled_from(RELEASES),
    nodes=st.integers(1, 4),
    size=st.integers(1, 4),
    loss=st.sampled_from([0.02, 0.1, 0.4]),
    seed=st.integers(0, 1 << 30),
)
def test_a_damaged_log_gives_the_right_machine_or_an_error(read, release, nodes, size, loss, seed):
    chance = random.Random(seed)
    ran = running(chance.sample(range(size), size), nodes=nodes, pattern=1 if size > 1 else 3)
    lines = log_text(ran, release, with_graph=chance.random() < 0.5).splitlines(keepends=True)
    text = "".join(
        line if chance.random() > loss else line[: chance.choice([0, chance.randrange(len(line))])]
        for line in lines
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            found = read(text)
    except MslError as error:
        assert error.code == "bad-log"
    else:
        assert found.node_ranks == ran.machine.node_ranks
        assert list(found.logged_channels) == ran.channels


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("NCCL version", "RCCL version", "RCCL 2.19.3 is not emulated"),
        (r"(?m)^.*\[[12]\] NCCL.*$", "", "line of rank 1-2, 5-6 is missing, of 8 ranks"),
        (r"\[1\] \S+->\d+->\S+", "", "rank 0-7 is cut before channel 1"),
        (r"\[1\] -1/-1/-1->3->2", "[1] 2/-1/-1->3->2", "do not make a tree on channel 1"),
        (r"NCCL INFO (Channel|Ring)", "", "gives? channel 0 no ring"),
        ("nranks 8", "nranks 7", "a rank beyond the 7"),
        ("nranks 8", "nranks 999999999", "too many"),
        (r"busId \w+", "busId 0", "fit no division"),
        ("NCCL INFO", "", "run with NCCL_DEBUG=INFO"),
    ],
)
def test_a_log_that_does_not_tell_enough_is_refused(read, old, new, message):
    text, changes = re.subn(old, new, log_text(running(range(4), nodes=2)))
    assert changes
    with pytest.raises(MslError, match=message):
        read(text, version=None)


def test_a_missing_file_is_named(workdir):
    with pytest.raises(MslError, match=r"absent\.log: error\[no-input\]"):
        Machine.from_log("absent.log")


def test_the_field_sample_is_read_under_a_version(shared):
    path = shared / "corpus" / "field" / "nccl_2_21_5.log"
    assert Machine.from_log(path, version="2.19.3").node_ranks == ((0, 1),)
