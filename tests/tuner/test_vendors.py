"""A sample of tools/bench_tune.py."""

import json

import pytest

from msl.loader.sources import load_executable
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
    rows = compared(load_executable(shared / "corpus/xml" / name, target), manifest)
    [(ratio, _, is_stock)] = (row for row in rows if row.size == size)
    assert ratio >= 1 and not is_stock


def test_a_size_that_was_not_tuned_for_is_compared_with_the_baseline(mslc):
    flags = "--target", "rccl", "--min-bytes", "1M", "--max-bytes", "2M", "-o", "vendor.xml"
    mslc("compile", "allreduce_allpairs", "--protocol", "Simple", "--instances", 4, *flags)
    rows = list(compared(load_executable("vendor.xml", "rccl"), {"predictions": []}))
    outcome = mslc("simulate", "vendor.xml", "--topology", "mi300x", "--sizes", "1M,2M", "--json")
    assert rows == [
        (pytest.approx(row["time_us"] / row["baseline_us"], 1e-4), row["bytes"], True)
        for row in json.loads(outcome.out)
    ]
