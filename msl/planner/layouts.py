"""Every way of giving a job's GPUs to its degrees."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from msl.planner.job import Job


def layouts(job: Job, choices: Mapping[str, Sequence[int]]) -> Iterator[Job]:
    """A degree that `choices` lacks takes each value that divides what is left.

    All GPUs are used, unless the choices leave no dense degree open.
    """
    dense = "tp", "cp", "pp", "dp"
    is_fixed = all(len(choices.get(key, ())) == 1 for key in dense)
    ranks = math.prod(choices[key][0] for key in dense) if is_fixed else job.gpus

    def options(key: str, left: int) -> list[int]:
        if key in ("ep", "etp") and not job.model.experts and key not in choices:
            return [1]
        return [n for n in choices.get(key, range(1, left + 1)) if n > 0 and left % n == 0]

    for pp in options("pp", ranks):
        stage = ranks // pp
        experts = [(ep, etp) for ep in options("ep", stage) for etp in options("etp", stage // ep)]
        for tp in options("tp", stage):
            for cp in options("cp", stage // tp):
                if (dp := stage // tp // cp) not in choices.get("dp", [dp]):
                    continue
                for (ep, etp), zero in product(experts, choices.get("zero", [job.zero])):
                    yield job._replace(tp=tp, cp=cp, pp=pp, dp=dp, ep=ep, etp=etp, zero=zero)
