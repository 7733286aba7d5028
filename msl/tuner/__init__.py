"""Finds the fastest file for each size on a machine, and writes them as a bundle.

`tuning.tune` is public, and runs these stages. The planner calls the same modules.

1. `calls` turns the options into one `Calls` for each collective and placement, on a part of the
   machine from `groups`. `workload` does so for a job's calls, which `call_log` reads.
2. `candidates` and `scripts` list the `recipes` to try, in the order of `estimates`. `plans` has
   the forms of MSCCL++ plans.
3. `search` has `evaluate` simulate their `builds`, and prunes by `floors` and `stand_ins` those
   that cannot win. `instances` adds wider and narrower plans.
4. `ranges` chooses the files and their ranges. `shipped` and `carrying` add the runtime's own.
5. `bundle` builds and verifies the files, adds `predictions`, `page` and `confirm`, and has
   `storage` write them.
"""

from msl.tuner.tuning import tune

__all__ = ["tune"]
