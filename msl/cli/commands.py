"""The commands of `mslc`, with their summaries. Each is the module of its name in this package."""

COMMANDS = {
    "compile": "compile an algorithm to verified MSCCL XML or an MSCCL++ plan, or repair XML",
    "verify": "verify an MSCCL XML file or an MSCCL++ plan, whichever tool wrote it",
    "list": "list the library's algorithms and machines",
    "topo": "show a machine's topology, or convert it to a machine file",
    "emulate": "run a schedule on real numbers in one process, bit for bit as the runtime would",
    "diagnose": "say whether a real run's saved result is off by rounding or by a bug",
    "run": "run a schedule with one process for each rank, on torch.distributed",
    "simulate": "predict a schedule's time on a machine, beside the bound and the stock library",
    "calibrate": "fit a machine file to the output of nccl-tests on your cluster",
    "view": "draw schedules on one HTML page",
    "export": "write a schedule or a plan for another tool, such as ASTRA-sim",
    "synth": "find an algorithm for a machine, and compile it",
    "tune": "write a bundle with the best file for each size range on a machine",
    "plan": "check a training job's layout, predict its traffic and tune for it",
}
