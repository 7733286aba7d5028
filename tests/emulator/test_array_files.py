import json
from pathlib import Path

import numpy as np
import pytest

from msl import MslError
from msl.emulator import diagnose, emulate
from msl.emulator.array_files import read_array

torch = pytest.importorskip("torch")


@pytest.fixture
def inputs(workdir):
    """Four ranks' tensors, saved as in0.pt to in3.pt, and their sum without rank 2 as out.pt."""
    tensors = list(torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(0)).bfloat16())
    for rank, tensor in enumerate(tensors):
        torch.save(torch.nn.Parameter(tensor), f"in{rank}.pt")
    torch.save({"step": 3, "grad": tensors[0] + tensors[1] + tensors[3]}, "out.pt")
    return tensors


FILES = [f"in{rank}.pt" for rank in range(4)]


def test_paths_stand_for_arrays(inputs):
    torch.save(inputs, "list.pt")
    torch.save(torch.stack(inputs), "stacked.PTH", _use_new_zipfile_serialization=False)
    torch.save(inputs, "gradients.bin")
    expected = diagnose(inputs, inputs[0] + inputs[1] + inputs[3])
    assert (expected.kind, expected.missing_rank) == ("error", 2)
    for given in FILES, "list.pt", "gradients.bin", Path("stacked.PTH"), [inputs[0], *FILES[1:]]:
        assert diagnose(given, "out.pt") == expected
    assert diagnose(FILES, [None, "out.pt", None, None]).missing_rank == 2
    emulation = emulate("allreduce_ring", FILES, arguments=["--ranks", "4"])
    assert emulation.diagnose("out.pt").missing_rank == 2
    with pytest.warns(UserWarning, match="in3.pt is rank 0"):
        assert diagnose(FILES[::-1], "out.pt").missing_rank == 1


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_no_code_in_a_file_is_run(workdir):
    torch.save(LeavesAMark(), "object.pt")
    with pytest.raises(MslError, match=r"object\.pt: error\[bad-array\].*could run code"):
        read_array("object.pt")
    assert not Path("mark").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"a": torch.ones(2), "b": torch.ones(2)}, r"tensors under \['a', 'b'\]"),
        ([torch.ones(2), torch.ones(3)], "of one shape and type"),
        ([torch.ones(2), torch.ones(2).half()], "of one shape and type"),
        ({"model": {"a": torch.ones(2)}}, "none at its top level"),
        (7, "must hold a tensor"),
        (torch.ones(2, 2).to_sparse(), "has no NumPy view"),
    ],
)
def test_a_file_without_one_plain_tensor_is_refused(workdir, content, words):
    torch.save(content, "x.pt")
    with pytest.raises(MslError, match=rf"x\.pt: .*{words}"):
        read_array("x.pt")


def test_a_cut_or_missing_file_and_an_unsafe_torch_are_named(inputs, monkeypatch):
    Path("cut.pt").write_bytes(Path("out.pt").read_bytes()[:300])
    with pytest.raises(MslError, match="cut or damaged"):
        read_array("cut.pt")
    with pytest.raises(MslError, match=r"absent\.pt: error\[no-input\]"):
        read_array("absent.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(MslError, match=r"needs torch 2\.6"):
        read_array("out.pt")


def test_emulate_reads_them(inputs, mslc):
    arguments = "--inputs", *FILES, "--observed", "out.pt", "--", "--ranks", "4"
    assert "the input of rank 2 is missing" in mslc("emulate", "allreduce_ring", *arguments).out


def test_the_command_needs_only_the_files(inputs, mslc):
    outcome = mslc("diagnose", "--inputs", *FILES, "--observed", "out.pt", "--json")
    assert (outcome.status, json.loads(outcome.out)["missing_rank"]) == (1, 2)
    np.save("mean.npy", torch.stack(inputs).mean(0).float().numpy())
    outcome = mslc("diagnose", "--inputs", *FILES, "--observed", "mean.npy", "--op", "avg")
    assert (outcome.status, outcome.out.split(":")[0]) == (0, "rounding")
    assert outcome.out.endswith("allreduce with avg, on 4 ranks of bfloat16 in shape (8, 16)\n")
