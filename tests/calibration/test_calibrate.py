import json
import os
import re
import subprocess
from pathlib import Path
from statistics import median

import pytest

from msl import MslError, activate
from msl.backends.backend import Environment
from msl.backends.registry import target_named
from msl.calibration import calibrate
from msl.calibration.failures import DROPPED
from msl.calibration.placing import with_timings
from msl.calibration.stock import stock_time
from msl.cli.main import main
from msl.simulator import simulate
from msl.simulator.baseline import baseline
from msl.simulator.costs import calibration_of, costs_of, network_of, network_profile
from msl.simulator.plan_constants import plan_status
from msl.simulator.stock import StockModel
from msl.topology import load_topology
from msl.topology.physical import MachineTopology
from msl.topology.subsets import Parts
from msl.topology.timings import Timings
from msl.tuner import tune
from msl.tuner.calls import Calls, Demand
from msl.tuner.confirm import MARK, measuring_commands
from tools.benchmark_logs import log_text
from tools.score_calibration import errors_left_out, read_series

pytestmark = pytest.mark.usefixtures("workdir")

TIMES = {1 << power: round(30 + (1 << power) / 5e4, 2) for power in range(10, 29, 2)}
SIZES = [1024, 2048, 4096, 8192]


def save(text, name="stock.log"):
    Path(name).write_text(text)
    return name


def codes(result):
    return [each.code for each in result.diagnostics]


def test_the_baseline_becomes_the_log_and_the_rest_of_the_machine_stays(capsys):
    log = save(
        log_text("allreduce", TIMES | {1024: 900, 1 << 16: (7000, 9000)}, 16, 2, "NVIDIA H200")
    )
    flags = "--topology dgx_h100 --nodes 2 -o site.toml --json"
    assert main(["calibrate", log, *flags.split()]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["fits"][0]["after"] == 0 < printed["fits"][0]["before"]
    assert [each["code"] for each in printed["diagnostics"]] == ["time-left-out"] * 2
    site, plain = load_topology("site.toml"), load_topology("dgx_h100")
    assert site.machine._replace(timings=plain.machine.timings) == plain.machine
    assert site.machine.timings.calibration == plain.machine.timings.calibration
    for size, time in TIMES.items():
        assert stock_time("allreduce", site.joined(2), size) == pytest.approx(time, rel=0.01)
    assert stock_time("allreduce", site, 1 << 20) == stock_time("allreduce", plain, 1 << 20)


def test_the_network_that_two_nodes_show_predicts_eight():
    two, eight = load_topology("dgx_h100", 2), load_topology("dgx_h100", 8)
    truth = network_of(two)._replace(latency=60.0, efficiency=0.4)
    times = {size: StockModel(two).time("allreduce", size, truth) for size in TIMES}
    site = calibrate(save(log_text("allreduce", times, 16, 2)), two).topology
    assert stock_time("allreduce", site.joined(4), 1 << 24) == pytest.approx(
        StockModel(eight).time("allreduce", 1 << 24, truth), rel=0.1
    )


def test_a_network_counts_as_fitted_once_its_latency_was_seen():
    def fitted(times):
        return calibrate(save(log_text("allreduce", times, 16, 2)), "dgx_a100", nodes=2)

    assert network_of(load_topology("dgx_a100", 2)).status == "uncalibrated"
    site = fitted(TIMES).topology
    statuses = [calibration_of(site, protocol) for protocol in ("Simple", "LL", "LL128")]
    assert statuses == ["roughly fitted", "uncalibrated", "uncalibrated"]
    large = fitted({size: time for size, time in TIMES.items() if size > 1 << 24})
    assert (network_of(large.topology).status, codes(large)) == ("uncalibrated", ["doubtful-log"])


def test_times_in_a_graph_are_not_interleaved_with_others():
    plain = log_text("allreduce", {64: 20, 128: 20, 256: 21, 512: 22})
    in_graph = log_text("allreduce", {64: 9, 256: 10}).replace("graph: 0", "graph: 10")
    result = calibrate(save(in_graph, "graph.log"), calibrate(save(plain), "dgx_a100").topology)
    curve = result.topology.machine.timings.stock[-1]
    assert (curve.times, codes(result)) == (((64, 9), (256, 10), (512, 22)), ["baseline-replaced"])
    assert "doubtful-log" in codes(calibrate(save(plain + in_graph), "dgx_a100"))


def test_calibrating_again_adds_and_never_loses_a_users_file():
    calibrate(save(log_text("allreduce", {64: 20, 4096: 30})), "dgx_a100", "site.toml")
    more = log_text("allreduce", {4096: 25, 8192: 40}) + log_text("allreduce", {64: 9}, 4)
    site = calibrate(save(more), "site.toml", "site.toml").topology
    local = {curve.ranks: curve.times for curve in site.machine.timings.stock if curve.is_local}
    assert local == {8: ((64, 20), (4096, 25), (8192, 40)), 4: ((64, 9),)}
    edited = Path("site.toml").read_text() + "# mine\n"
    with pytest.raises(MslError, match="lose its comments"):
        calibrate("stock.log", save(edited, "site.toml"), "site.toml")
    with pytest.raises(OSError, match="an input"):
        calibrate("stock.log", "site.toml", "stock.log")
    assert (Path("site.toml").read_text(), Path("stock.log").read_text()) == (edited, more)


def test_wrong_results_are_reported_and_their_times_left_out():
    text = re.sub(r"(?m)^( +4096 .*) 0$", r"\1 12", log_text("allreduce", TIMES | {4096: (31, 5)}))
    result = calibrate(save(text), "dgx_a100")
    assert codes(result) == ["wrong-result"] and "4 KiB" in result.diagnostics[0].message
    assert stock_time("allreduce", result.topology, 4096) == 31


def test_a_time_that_is_no_number_is_reported():
    result = calibrate(save(log_text("allreduce", TIMES | {4096: float("nan")})), "dgx_a100")
    assert codes(result) == ["broken-row"] and result.fits[0].times == len(TIMES) - 1


def without_gpus(text, kept=0):
    return re.sub(rf"#  Rank +(?![0-{kept}] ).*\n", "", text)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (log_text("allreduce", TIMES, 16, 2), {}, "give --nodes 2"),
        (log_text("allreduce", TIMES), {"nodes": 2}, "8 ranks on 1 node, but .* 16 on 2 nodes"),
        (log_text("allreduce", TIMES, 4), {}, "give --ranks 4"),
        (log_text("allreduce", TIMES, 8, 2), {}, "4 GPUs in a node, not 8"),
        (log_text("allreduce", TIMES, 8, 2), {"nodes": 2}, "4 GPUs in a node, not 8"),
        (without_gpus(log_text("allreduce", TIMES, 16, 2), 7), {}, "16 ranks on 2 nodes"),
        (without_gpus(log_text("allgather", TIMES, 32, 4)), {"nodes": 2}, "32 ranks"),
        (log_text("allreduce", TIMES, gpu="NVIDIA H100 80GB"), {}, "on NVIDIA H100 80GB"),
        ("RCCL version : 2.22.3\n" + log_text("allreduce", TIMES), {}, "AMD GPUs"),
        (log_text("allreduce", {1 << 30: 500}), {}, "the links of DGX_A100 need"),
        (log_text("allreduce", TIMES), {"collective": "allgather"}, "shows all_reduce_perf"),
        (log_text("allreduce", TIMES).replace(" time ", " cputime "), {}, "without -C"),
        (log_text("allreduce", TIMES).replace("7 Group  0", "7 Group  1"), {}, "several groups"),
        ("NCCL version 2.12.12.MSCCL.0.7.4\n" + log_text("allreduce", TIMES), {}, "used MSCCL"),
        ("Rank 0: 64 bytes 9 us\n", {}, "--bundle"),
        (log_text("allreduce", {0: 1}), {}, "no time that can be used"),
        ("Segmentation fault\n", {}, "no complete row"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_ambiguous_or_contradicts_the_machine_is_an_error(text, options, words):
    with pytest.raises(MslError, match=words) as caught:
        calibrate(save(text), "dgx_a100", "site.toml", **options)
    assert caught.value.diagnostics[0].site.file == "stock.log"
    assert not Path("site.toml").exists()


def test_every_second_size_of_a_published_series_predicts_the_others(shared):
    wanted = "aic_h100x8_n1_alltoall", "polaris_n2_allreduce", "aac_mi300x_n2_allreduce"
    every = [each for each in read_series(shared / "corpus/timings") if each.name in wanted]
    assert len(every) == len(wanted)
    assert median(error for series in every for error in errors_left_out(series, 0)) < 0.1


def tuned(machine, **options):
    options = {"sizes": SIZES, "placement": "in-place", "quick": True, "workers": 1} | options
    manifest = tune("allreduce", machine, "b", **options)
    return {row["bytes"]: row for row in manifest["predictions"][0]["sizes"]}


def confirm(mpirun, **variables):
    os.makedirs("bin", exist_ok=True)
    os.chmod(save(f"#!/bin/sh\n{mpirun}\n", "bin/mpirun"), 0o755)
    environment = {"PATH": f"{os.getcwd()}/bin:{os.defpath}", **variables}
    return subprocess.run(["b/confirm.sh"], env=environment, capture_output=True, text=True)


def test_tuning_again_drops_what_lost_though_no_constants_reproduce_it(capsys):
    stock = log_text("allreduce", dict.fromkeys(SIZES, 60), 4)
    calibrate(save(stock), "amd4", "site.toml")
    first = tuned("site.toml")
    assert all(row["file"] for row in first.values())
    times = {size: (60, row["time_us"]) for size, row in first.items()} | {4096: (60, 66)}
    save(log_text("allreduce", times, 4), "bundle.txt")
    mpirun = 'if [ -n "$MSCCL_ALGO_DIR" ]; then cat bundle.txt; else cat stock.log; fi'
    assert confirm(mpirun, MSCCL_ALGO_DIR="left/by/env.sh").returncode == 0

    assert main(["calibrate", "--bundle", "b", "--topology", "site.toml", "-o", "site.toml"]) == 0
    report, said = capsys.readouterr()
    assert re.search(r"4 KiB .* 66\.0 +60\.0 +60\.0 +0\.91x +lost", report)
    assert "3 won and 1 lost" in report and "tune again with --topology site.toml" in said
    second = tuned("site.toml")
    assert [size for size, row in second.items() if row["file"]] == [1024, 2048, 8192]
    with pytest.raises(MslError, match="another bundle"):
        calibrate([], "site.toml", bundle="b")


def test_no_untried_protocol_steps_in_where_the_fit_explains_a_loss():
    calibrate(save(log_text("allreduce", dict.fromkeys(SIZES, 60), 4)), "amd4", "site.toml")
    assert all(row["file"] for row in tuned("site.toml").values())
    log = save(log_text("allreduce", dict.fromkeys(SIZES, (60, 70)), 4), "bundle.log")
    assert calibrate(log, "site.toml", "site.toml", bundle="b").fits[-1].after < 0.05
    assert not any(row["file"] for row in tuned("site.toml").values())


@pytest.mark.parametrize("target", ["rccl", "mscclpp"])
def test_a_bundle_is_emptied_if_every_file_lost(target, capsys):
    calibrate(save(log_text("allreduce", dict.fromkeys(SIZES, 60), 4)), "amd4", "site.toml")
    tuned("site.toml", target=target, sizes=SIZES[:1])
    mpirun = """case "$* $MSCCL_ALGO_DIR" in
        *--size*) echo "Rank: 0 Execution time: 90 us, data size: 1024 bytes" ;;
        *xml) cat bundle.txt ;;
        *) cat stock.log ;; esac"""
    save(log_text("allreduce", {1024: 90}, 4), "bundle.txt")
    confirm(mpirun, MSL_EXECUTOR_TEST="stock.log")
    calibrate([], "site.toml", "site.toml", bundle="b")
    flags = f"--topology site.toml --target {target} --sizes 1K --placement in-place --quick -o b"
    assert main(["tune", "allreduce", "--workers", "1", *flags.split()]) == 0
    assert "has no files" in capsys.readouterr().err
    assert not [*Path("b").glob("xml/*"), *Path("b").glob("plans/*")]
    assert activate("b") == {}
    sourced = subprocess.run(["sh", "-ec", ". b/env.sh; env"], env={}, capture_output=True)
    assert sourced.returncode == 0 and not re.search(b"MS(CC)?L", sourced.stdout)
    with pytest.raises(MslError, match="has no files"):
        calibrate([], "site.toml", bundle="b")
    assert tuned("amd4", target=target, sizes=SIZES[:1])[1024]["file"]


def test_confirm_sh_keeps_earlier_logs_and_goes_on_after_a_failure():
    tuned("amd4", sizes=[1024, 3072])
    assert confirm("echo first").returncode == 0
    done = confirm('echo "$@"; exit 3')
    assert done.returncode == 1 and "a run failed" in done.stderr
    assert Path("b/logs/stock.log").read_text().count("failed") == 2
    assert "MSCCL" not in Path("b/logs/stock.log").read_text()
    assert "first" in Path("b/logs/bundle.log.1").read_text()


def test_a_file_whose_run_died_is_unconfirmed_and_not_chosen_again(capsys):
    calibrate(save(log_text("allreduce", dict.fromkeys(SIZES, 60), 4)), "amd4", "site.toml")
    times = {size: row["time_us"] for size, row in tuned("site.toml").items() if size < 4096}
    save(log_text("allreduce", times, 4).partition("# Out")[0], "bundle.txt")
    confirm('if [ -n "$MSCCL_ALGO_DIR" ]; then cat bundle.txt; exit 139; else cat stock.log; fi')
    assert main(["calibrate", "--bundle", "b", "--topology", "site.toml", "-o", "next.toml"]) == 0
    report, said = capsys.readouterr()
    assert re.findall(r"(?m)^ *(\d) KiB .* untimed$", report) == ["4", "8"]
    assert "2 cannot be judged" in report and "this run failed after 2 KiB" in said
    [failed] = [
        file for file in load_topology("next.toml").machine.timings.measured if not file.times
    ]
    assert f"will not choose {failed.algorithm} again" in said and "drop what failed" in said

    save(log_text("allreduce", dict.fromkeys(SIZES, 20), 4), "whole.log")
    cleared = calibrate("whole.log", "next.toml", bundle="b").topology
    assert all(file.times for file in cleared.machine.timings.measured)
    confirm("cat bundle.txt; exit 139")
    assert "file-dropped" not in codes(calibrate([], "site.toml", bundle="b"))
    tuned("next.toml")
    files = json.loads(Path("b/manifest.json").read_text())["files"]
    assert files and failed.algorithm not in [file["algorithm"] for file in files]


def test_a_group_is_timed_on_its_own_nodes_and_with_its_logged_types():
    whole = load_topology("dgx_a100", 2)
    [part] = Parts(whole).of([[0, 1, 8, 9]])
    demands = Demand(64, 2, 1, 64), Demand(128, 4, 1, 128), Demand(256, 4, 1, 256)
    calls = Calls("allreduce", part.topology, target_named("msccl"), "in-place", (64, 128, 256))
    commands = measuring_commands([calls._replace(demands=demands)], Environment({}, {}, []))
    assert commands == [
        "mpirun -np 4 -N 2 all_reduce_perf -b 64 -e 64 -f 2 -g 1 -d half",
        "mpirun -np 4 -N 2 all_reduce_perf -b 128 -e 256 -f 2 -g 1 -d float",
    ]
    log = f"# {MARK} stock 0: {commands[0]}\n" + log_text("allreduce", {64: 30}, 4, 2)
    site = calibrate(save(log), whole, ranks=4).topology
    assert stock_time("allreduce", Parts(site).of([[0, 1, 8, 9]])[0].topology, 64) == 30


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_fit_clears_the_caveat_and_trusts_only_what_it_saw(nodes):
    plain = load_topology("amd4", nodes)

    def machine(**changes):
        costs = costs_of(plain)._replace(status="roughly fitted", **changes)
        return with_timings(plain, Timings(costs, None, network_profile("slingshot")))

    flags = f"allreduce_ring --topology amd4 --nodes {nodes} --protocol Simple -o ring.xml -q"
    assert main(["compile", *flags.split()]) == 0
    sizes = [1 << 14, 1 << 18, 1 << 22, 1 << 24]
    times = {
        e.bytes: e.time_us for e in simulate("ring.xml", machine(network_efficiency=0.3), sizes)
    }
    log = save(log_text("allreduce", times, plain.ranks, nodes))
    published = machine(network_efficiency=0.1, caveat="timed without GPUDirect RDMA")
    result = calibrate(log, published, "site.toml", bundle="ring.xml")
    site = load_topology("site.toml", 2 if nodes == 1 else None)
    assert not costs_of(site).caveat and result.fits[-1].after < 0.03
    assert calibration_of(site, "Simple") == ("roughly fitted" if nodes > 1 else "uncalibrated")
    assert costs_of(site).network_efficiency == pytest.approx(0.3 if nodes > 1 else 0.1, rel=0.1)
    assert costs_of(site).link_efficiency == costs_of(plain).link_efficiency


def test_the_times_of_a_file_fit_the_simulator():
    flags = "allreduce_ring --topology amd4 --target rccl --protocol LL -o ring.xml -q"
    assert main(["compile", *flags.split()]) == 0
    sizes = [1 << power for power in range(10, 19)]
    times = {each.bytes: 1.6 * each.time_us for each in simulate("ring.xml", "amd4", sizes)}
    log = save(log_text("allreduce", times | {1024: 999, 1 << 14: 5000}, 4), "ring.log")
    result = calibrate(log, "amd4", bundle="ring.xml")
    assert result.fits[0].before > 0.3 > 0.05 > result.fits[0].after
    for each in simulate("ring.xml", result.topology, sizes):
        assert each.time_us == pytest.approx(times[each.bytes], rel=0.1)
        assert each.calibration == "roughly fitted"
    Path("site.toml").write_text(result.text)
    assert calibration_of(load_topology("site.toml"), "Simple") == "uncalibrated"
    assert "no-stock-times" in codes(result)

    stock = save(log_text("allreduce", dict.fromkeys(sizes, 5000), 4))
    with pytest.raises(MslError, match="--stock"):
        calibrate([stock, log], "amd4", bundle="ring.xml")
    wrong = save(re.sub(r"(?m)^( +4096 .*) 0$", r"\1 3", Path(log).read_text()), "wrong.log")
    with pytest.raises(MslError, match=r"ring\.xml gave wrong results at 4 KiB"):
        calibrate(wrong, "amd4", bundle="ring.xml", stock=stock)


def test_a_bundle_of_plans_is_measured_fitted_and_dropped_where_it_lost():
    calibrate(save(log_text("allreduce", dict.fromkeys(SIZES, 40), 4)), "amd4", "site.toml")
    assert all(row["file"] for row in tuned("site.toml", target="mscclpp").values())
    mpirun = """
        size=$(echo "$@" | sed -n 's/.*--size \\([0-9]*\\).*/\\1/p')
        case $size in "") exec cat stock.log ;; 8192) time=45 ;; *) time=20 ;; esac
        echo "executor_test.py:7: DeprecationWarning"
        for rank in 0 1 2 3; do
            echo "Rank: $rank Execution time: $time us, data size: $size bytes"
        done"""
    assert "MSL_EXECUTOR_TEST" in confirm(mpirun).stderr
    assert confirm(mpirun, MSL_EXECUTOR_TEST=save("", "executor_test.py")).returncode == 0
    result = calibrate([], "site.toml", "site.toml", bundle="b")
    assert [each.verdict for each in result.outcomes] == ["won", "won", "won", "lost"]
    assert result.fits[-1].after < 0.1 < result.fits[-1].before
    assert result.topology.machine.timings.plan_costs.status == "roughly fitted"
    second = tuned("site.toml", target="mscclpp")
    assert [size for size, row in second.items() if row["file"]] == SIZES[:3]


def test_a_curve_counts_as_measured_down_to_half_its_gpus():
    def stock(machine, ranks):
        return baseline("allreduce", Parts(machine).of([range(ranks)])[0].topology, 1024, "azure")

    node = load_topology("dgx_h100")
    assert [stock(node, ranks).is_measured for ranks in (2, 4, 6)] == [False, True, True]
    site = calibrate(save(log_text("allreduce", TIMES, 4)), node, ranks=4).topology
    assert stock(site, 2).is_measured and stock(site, 2).name.endswith("scaled from 4 GPUs")
    assert stock(site, 6) == stock(node, 6)


def test_a_plan_whose_run_died_is_dropped():
    calibrate(save(log_text("allreduce", dict.fromkeys(SIZES, 40), 4)), "amd4", "site.toml")
    tuned("site.toml", target="mscclpp", sizes=SIZES[:2])
    mpirun = """case "$*" in
        *"--size 1024"*) echo "Rank: 0 Execution time: 9 us, data size: 1024 bytes" ;;
        *--size*) exit 134 ;;
        *) cat stock.log ;; esac"""
    confirm(mpirun, MSL_EXECUTOR_TEST="stock.log")
    [note] = [e for e in calibrate([], "site.toml", bundle="b").diagnostics if e.code == DROPPED]
    assert "has no time at 2 KiB" in note.message


def test_a_few_plans_in_one_node_vouch_for_no_other_kind_and_no_other_network():
    machine = load_topology("dgx_h100").machine._replace(network="efa")
    flags = "allreduce_allpairs --ranks 8 --protocol LL --target mscclpp -o pairs.json -q"
    assert main(["compile", *flags.split()]) == 0
    [predicted] = simulate("pairs.json", MachineTopology(machine), 1 << 14)
    log = save("".join(f"Rank {r}: 16384 bytes {predicted.time_us:.2f} us\n" for r in range(8)))
    site = calibrate(log, MachineTopology(machine), bundle="pairs.json").topology
    costs = site.machine.timings.plan_costs
    assert plan_status(costs, site, False, False) == "roughly fitted"
    assert plan_status(costs, site.joined(2), True, True) == "uncalibrated"


def test_a_measured_baseline_is_not_said_to_lack_the_shipped_files(capsys):
    calibrate(save(log_text("allreduce", dict.fromkeys(SIZES, 60), 4)), "amd4", "site.toml")
    for machine in "amd4", "site.toml":
        flags = ["--topology", machine, "--target", "rccl", "--sizes", "1K"]
        for command in "simulate allreduce_ring", "tune allreduce --quick --workers 1 -o b":
            assert main([*command.split(), *flags]) == 0
            assert ("turned off" in capsys.readouterr().out) == (machine == "amd4")


def test_hosts_whose_names_were_blanked_out_are_told_apart_by_their_gpus():
    named = log_text("allreduce", TIMES, 16, 2)
    blanked = calibrate(save(re.sub(r" on +\S+", " on xxx", named)), "dgx_a100", nodes=2)
    assert codes(blanked) == ["inferred"]
    assert blanked.text == calibrate(save(named), "dgx_a100", nodes=2).text
    with pytest.raises(MslError, match="16 ranks on 1 node"):
        calibrate(save(log_text("allreduce", TIMES, 16, 1)), "dgx_a100", nodes=2)


def test_a_run_that_waited_for_each_call_is_doubted():
    line = "# Blocking Enabled: wait for completion and barrier after each collective\n# Using"
    text = log_text("allreduce", TIMES).replace("# Using", line)
    assert codes(calibrate(save(text), "dgx_a100")) == ["doubtful-log"]
