import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pytest

from msl import MslError
from msl.distributed import launcher
from msl.distributed.launcher import launch
from msl.distributed.settings import RunSettings
from msl.distributed.trials import list_trials
from msl.emulator.emulation import emulate
from msl.emulator.numerics import FLOAT_TYPES, OPERATORS, TYPES, differing, element_type
from msl.loader.sources import load_executable
from tests.emulator.library_cases import compiled, whole_library

torch = pytest.importorskip("torch")
from tests.distributed import workers  # noqa: E402

GLOO = RunSettings("gloo", "cpu", 120)
needs_proc = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads /proc")


def case(built, dtype, op, chunk_elements=600, inputs=None):
    loaded, kind = load_executable(built), element_type(dtype)
    size = loaded.schedule.chunks_per_loop * chunk_elements * kind.itemsize
    trial = list_trials(loaded, [size], kind, op, None)[0][-1]
    data = {"size": size, "dtype": dtype} if inputs is None else {"inputs": inputs}
    return trial, emulate(built, op=op, inplace=trial.listing.inplace, **data)


def any_bits(dtype):
    """For four ranks: NaNs, infinities, subnormals and both zeros."""
    kind, random = element_type(dtype), np.random.default_rng(0)
    data = np.frombuffer(random.bytes(4 * 2400 * kind.itemsize), kind).reshape(4, -1).copy()
    data[:, :400] = random.choice([0.0, -0.0, np.nan, np.inf, -np.inf], (4, 400))
    return list(data)


@pytest.mark.parametrize("ranks", [4, 8])
def test_the_whole_library_gives_the_emulators_bits(ranks):
    library, types = whole_library(ranks), cycle(FLOAT_TYPES)
    cases = [case(built, next(types), "sum") for built in library.values()]
    if ranks == 4:
        allpairs = compiled("allreduce_allpairs", 4)
        cases += [case(allpairs, dtype, op, 20) for dtype, op in product(TYPES, OPERATORS)]
        cases += [
            case(allpairs, t, op, inputs=any_bits(t)) for t, op in product(FLOAT_TYPES, OPERATORS)
        ]
        cases.append(case(compiled("allreduce_one_shot", 4), "float64", "sum", (2 << 20) // 8 + 9))
        for name, target in product(("gather_direct", "scatter_direct"), ("msccl", "rccl")):
            cases.append(
                case(compiled(name, 4, target=target, inplace=True, root=2), "int8", "sum")
            )
    work = partial(workers.raw_outputs, [(trial, e.inputs) for trial, e in cases])
    for rank, (outputs, rows) in enumerate(launch(work, ranks, GLOO)):
        for (_, emulation), output, row in zip(cases, outputs, rows, strict=True):
            wanted = emulation.outputs[rank]
            assert not differing(np.frombuffer(output, wanted.dtype), wanted).any(), emulation
            assert (row.wrong, row.same_bits) == (0, True), emulation


def test_calls_inside_an_existing_group():
    for rank, found in enumerate(launch(workers.inside_a_group, 3, GLOO)):
        own = [[rank, rank + 2, rank + 4], [rank + 1, rank + 3, rank + 5]]
        assert found["sum"] == ([[3, 9, 15], [6, 12, 18]], torch.bfloat16, own)
        assert found["max"] == [1 << 31 | 2, 2, 7]
        assert found["empty"] == (0,)
        assert found["broadcast"] == list(range(48))
        assert found["rejections"] == [
            "the input of rank 1 does not match that of rank 0 in size",
            "rank 2 has a different operator from rank 0",
            "the input of rank 0, 4 elements, does not divide into 3 chunks",
            "allreduce_ring is for 8 ranks, but the job has 3",
            "rank 0 was given another schedule or other options than rank 2",
        ]
        assert found.get("pair") is (None if rank == 1 else True)
        assert found["world"].ok
        assert [d.code for d in found["other rounding"].diagnostics] == ["other-bits"]
        assert [d.code for d in found["broken"].diagnostics] == ["wrong-result", "other-bits"]


def living(session):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session = stat.read_text().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                found.append(stat.parent.name)
    return found


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@needs_proc
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("is killed", "rank 2 died: it was ended by signal 9"),
        ("raises", "rank 2 failed: division by zero"),
        ("is stopped", "rank 2 died or stopped"),
        ("sleeps", "rank 2 got stuck"),
    ],
)
def test_a_lost_rank_is_named_and_no_process_is_left(how, words, monkeypatch):
    sessions, end = [], launcher._end
    monkeypatch.setattr(
        launcher, "_end", lambda process: (sessions.append(process.pid), end(process))
    )
    trial, _ = case(compiled("allreduce_ring", 4), "float32", "sum")
    with pytest.raises(MslError, match=words):
        launch(partial(workers.misbehave, how, [trial]), 4, GLOO._replace(timeout=4))
    assert living(*sessions) == []


CALLER = """
import functools, pathlib, signal, sys
from msl.distributed.launcher import launch
from msl.distributed.settings import RunSettings
from tests.distributed.idle import sleep
signal.signal(signal.SIGINT, signal.default_int_handler)
launch(functools.partial(sleep, pathlib.Path(sys.argv[1])), 2, RunSettings("gloo", "cpu", 120))
"""


@needs_proc
@pytest.mark.parametrize(
    ("victim", "number"),
    [("caller", signal.SIGINT), ("caller", signal.SIGKILL), ("supervisor", signal.SIGKILL)],
)
def test_no_process_outlives_its_caller(victim, number, tmp_path):
    command, root = [sys.executable, "-c", CALLER, tmp_path], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as caller:
        try:
            assert eventually(lambda: len(list(tmp_path.iterdir())) == 2)
            supervisor = int(next(tmp_path.iterdir()).stem)
            assert len(living(supervisor)) == 3
            os.kill(caller.pid if victim == "caller" else supervisor, number)
            errors = caller.communicate(timeout=120)[1]
        finally:
            caller.kill()
    assert eventually(lambda: not living(supervisor))
    assert victim == "caller" or "ended without a result" in errors
