"""Plans for the tests of PlanCommunicator and register_plans."""

from functools import cache

from msl import compile_program, load_program

RANKS = 4
ALGORITHMS = {
    "allreduce": "allreduce_allpairs",
    "allgather": "allgather_allpairs",
    "reducescatter": "reduce_scatter_allpairs",
    "alltoall": "alltoall_direct",
}
DEFAULT_PLACEMENT = {"allreduce": True, "allgather": True, "reducescatter": True, "alltoall": False}


@cache
def plan(collective="allreduce", protocol="LL", inplace=None, ranks=RANKS, **options):
    arguments = ["--ranks", ranks, "--protocol", protocol]
    if options.get("switch"):
        arguments = ["--topology", "dgx_h100", "--protocol", protocol]
    if inplace not in (None, DEFAULT_PLACEMENT[collective]):
        arguments.append("--inplace" if inplace else "--no-inplace")
    program = load_program(ALGORITHMS[collective], arguments)
    return compile_program(program, **{"target": "mscclpp", **options})
