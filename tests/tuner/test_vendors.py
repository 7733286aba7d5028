"""A sample of tools/bench_tune.py."""

import pytest

from msl.sources import load_schedule
from msl.tuner import tune
from tools.bench_tune import MACHINES, compared


@pytest.mark.parametrize(
    ("name", "collective", "size", "protocol"),
    [
        ("rccl-allreduce-allpairs-8n-simple.xml.xz", "allreduce", 8 << 20, "Simple"),
        ("azure-ag-1m.xml", "allgather", 1 << 20, "LL"),
    ],
)
def test_a_bundle_is_predicted_as_fast_as_a_vendor_s_file(
    shared, workdir, name, collective, size, protocol
):
    target = name.partition("-")[0]
    options = {"sizes": [size, 1 << 30], "protocols": [protocol], "placement": "in-place"}
    manifest = tune(collective, MACHINES[target], "b", target=target, workers=1, **options)
    [(ratio, _)] = compared(load_schedule(shared / "corpus/xml" / name, target), manifest)
    assert ratio >= 1
