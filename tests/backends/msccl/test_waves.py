"""Wide schedules run in waves. Here small ones are made to, so that the interpreter can judge."""

import random

import pytest

from msl import compile_program, load_program, verify_file
from msl.backends.msccl import execution
from msl.backends.msccl.verifier import results, wave_results
from msl.backends.msccl.verifier.verify import Verifier
from msl.ir.operations import fold
from msl.pipeline import executable_of
from tests.support.handmade import swap_and_add
from tools.oracle import trials


@pytest.fixture(params=[1e9, 0.01], ids=["to the end", "at first"])
def in_waves(request, monkeypatch):
    """Every run starts in waves, and either stays in them or soon goes on a block at a time."""
    monkeypatch.setattr(execution, "_WAVE_COST", 2)
    monkeypatch.setattr(execution, "_BLOCKS_PER_TURN", 1)
    monkeypatch.setattr(execution, "_MIN_WAVE_OPERATIONS", 0)
    monkeypatch.setattr(execution, "_WAVE_PATIENCE", request.param)
    monkeypatch.setattr(wave_results, "_MIN_STEPS_PER_BATCH", 0)


@pytest.mark.parametrize("seed", [0, 3])
def test_waves_find_what_the_interpreter_finds(in_waves, seed, tmp_path):
    assert trials.mutation_trial(random.Random(seed), tmp_path, max_ranks=4)


@pytest.mark.parametrize(("count", "codes"), [(2, []), (3, ["deadlock"])])
def test_waves_keep_to_the_bound_of_a_fifo(in_waves, tmp_path, count, codes):
    (path := tmp_path / "swap.xml").write_text(swap_and_add(count))
    found = verify_file(path, target="msccl").findings["msccl"]
    assert [finding.code for finding in found if finding.is_fault] == codes


@pytest.mark.parametrize("name", ["allreduce_ring", "alltoall_direct", "broadcast_chain"])
@pytest.mark.parametrize("slots", [0, 1, 2])
def test_single_pieces_move_as_they_do_in_any_wave(in_waves, monkeypatch, name, slots):
    schedule = executable_of(compile_program(load_program(name, ["--ranks", "4"]))).schedule
    parts = schedule, fold(schedule), execution.connect(schedule), 71
    monkeypatch.setitem(execution.PIECES_IN_FLIGHT, schedule.protocol, slots)
    run = execution.Run(*parts)

    def as_any_wave(self, ready, position, in_flight, capacity):
        return self._run_wave(ready, position, 0 * position, in_flight, capacity)

    monkeypatch.setattr(execution.Run, "_run_single_pieces", as_any_wave)
    general = execution.Run(*parts)
    assert (run.order.tolist(), run.cycles()) == (general.order.tolist(), general.cycles())
    assert slots == 1 or run.finished == bool(slots)


@pytest.mark.parametrize(
    "name", ["allreduce_allpairs", "reduce_scatter_ring", "allgather_ring", "alltoall_direct"]
)
def test_waves_prove_a_result_exactly_if_single_steps_do(in_waves, monkeypatch, name):
    program = load_program(name, ["--ranks", "4", "--no-inplace"])
    schedule = executable_of(compile_program(program)).schedule
    proofs = []
    monkeypatch.setattr(
        results, "proves_result", lambda *given: proofs.append(wave_results.proves_result(*given))
    )
    steps, rng = schedule.steps, random.Random(name)
    for step in rng.sample(range(len(steps)), 20):
        offsets = rng.choice([steps.src_offset, steps.dst_offset])
        kept = offsets[step]
        for offsets[step] in kept ^ 1, kept:
            data = Verifier(schedule).data(schedule.inplace)
            if data.outputs:
                assert proofs[-1] == (not data.undefined and not data.wrong)
    assert set(proofs) == {False, True}


def test_a_wide_schedule_is_verified_without_single_steps(monkeypatch):
    monkeypatch.delattr(results, "run_symbolically")
    monkeypatch.delattr(execution.Run, "_code_as_lists")
    compiled = compile_program(load_program("allreduce_ring", ["--ranks", "80"]))
    assert "msccl" in compiled.accepted_by
