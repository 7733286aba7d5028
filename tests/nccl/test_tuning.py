import pytest

from msl.diagnostics import MslError
from msl.nccl.communicator import Communicator
from msl.nccl.machine import Machine
from tests.nccl.machines import description, golden, machine


def choices(made, env=None, collective="allreduce"):
    return [f"{c.algorithm}/{c.protocol}" for c in Communicator(made, env).candidates[collective]]


def test_every_tuning_vector_matches(shared):
    checked = 0
    for vector in golden(shared)["tuning"]:
        communicator = Communicator(Machine.from_dict(vector["machine"]))
        for call in vector["calls"]:
            name = call["collective"]
            blocks = communicator.machine.ranks if name in ("allgather", "reduce_scatter") else 1
            size = call["count"] * {"float32": 4}[call["dtype"]] * blocks
            times = {
                f"{each.algorithm}/{each.protocol}": each.time_us(size)
                for each in communicator.candidates[name]
            }
            assert times == pytest.approx(call["time_us"], rel=1e-5)
            keys = "algorithm", "protocol", "channels_used", "threads"
            assert communicator.launch_config(name, size)[:4] == tuple(call[key] for key in keys)
            assert len(communicator.channels) == call["channels_total"]
            checked += 1
    assert checked == 40


def test_a_time_is_latency_and_size_over_bandwidth():
    plan = Communicator(machine(range(4)), {"NCCL_PROTO": "simple"}).launch_config(
        "allgather", 8_000_000
    )
    assert plan.time_us == pytest.approx(8.4 + 3 * 3.4 + 8000 / (20 * 4 / 3))


def test_nodes_and_generation_change_the_choice():
    def chosen(**options):
        return Communicator(machine(*[range(8)] * 12, **options)).launch_config(
            "allreduce", 1 << 18
        )

    assert (chosen().algorithm, chosen(nodes=16).algorithm) == ("Ring", "Tree")
    assert chosen(cc=70).time_us > chosen(cc=80).time_us


@pytest.mark.parametrize(
    ("options", "is_on"),
    [
        ({}, True),
        ({"cc": 86}, False),
        ({"typeintra": "PIX"}, False),
        ({"typeinter": "PXN"}, False),
        ({"typeinter": "PXN", "cc": 90}, True),
    ],
)
def test_ll128_is_on_only_where_it_is_safe_or_asked_for(options, is_on):
    made = machine(range(4), **options)
    assert ("Ring/LL128" in choices(made)) == is_on
    assert "Ring/LL128" in choices(made, {"NCCL_PROTO": "^LL"})


def test_cuda_11_8_drops_ll128_for_a_ring_of_two_h100s():
    made = Machine.from_dict(description([[0, 1]], cc=90) | {"cuda": "11.8"})
    assert [name for name in choices(made) if "128" in name] == ["Tree/LL128"]


def test_settings_are_case_blind_lists():
    env = {"NCCL_ALGO": "TREE", "NCCL_PROTO": "^ll128,SIMPLE", "NCCL_DEBUG": "INFO"}
    assert choices(machine(range(4)), env) == ["Tree/LL"]


def test_with_no_candidate_the_ring_returns_with_every_protocol():
    env = {"NCCL_ALGO": "Tree", "NCCL_PROTO": "LL"}
    found = choices(machine(range(4), cc=86), env, "reduce_scatter")
    assert found == ["Ring/LL", "Ring/LL128", "Ring/Simple"]


def test_a_slow_ring_has_half_the_threads():
    plan = Communicator(machine(range(4), speedintra=12)).launch_config("allgather", 1 << 28)
    assert (plan.protocol, plan.threads) == ("Simple", 256 + 32)


@pytest.mark.parametrize(
    ("env", "code", "named"),
    [
        ({"NCCL_ALGO": "nvls"}, "not-emulated", "NVLS is not"),
        ({"NCCL_ALGO": "Ring,NVLSTree"}, "not-emulated", "NVLSTree is not"),
        ({"NCCL_ALGO": "NVLS", "NCCL_NVLS_ENABLE": 0}, "not-emulated", "NVLS is not"),
        ({"NCCL_ALGO": "CollNetChain"}, "not-emulated", "CollNetChain is not"),
        ({"NCCL_NVLS_ENABLE": "1"}, "not-emulated", "NVLS is not"),
        ({"NCCL_COLLNET_ENABLE": "1", "NCCL_ALGO": "^Tree"}, "not-emulated", "CollNet is not"),
        ({"NCCL_NTHREADS": "256"}, "not-emulated", "NCCL_NTHREADS"),
        ({"NCCL_ALGO": "Rnig"}, "bad-setting", "'Rnig'"),
        ({"NCCL_MAX_NCHANNELS": "many"}, "bad-setting", "NCCL_MAX_NCHANNELS"),
        ({"NCCL_BUFFSIZE": "0"}, "bad-setting", "NCCL_BUFFSIZE"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(env, code, named):
    with pytest.raises(MslError, match=named) as caught:
        Communicator(machine(range(4)), env)
    assert caught.value.code == code


@pytest.mark.parametrize(
    "env",
    [
        {"NCCL_ALGO": "Ring,Tree", "NCCL_NVLS_ENABLE": 1},
        {"NCCL_ALGO": "Ring,Tree,NVLS", "NCCL_NVLS_ENABLE": 0},
        {"NCCL_ALGO": "^NVLS,NVLSTree"},
    ],
)
def test_switch_algorithms_that_cannot_run_are_no_obstacle(env):
    assert len(choices(machine(range(4), cc=90), env)) == 6
