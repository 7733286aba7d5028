"""The best schedule for each size on a machine, as a bundle that a runtime can load.

`tune` is public. The planner builds on these, by module path:

- `calls.Calls(collective, topology, target, placement, sizes, element_bytes, root)` is one kind of
  call at some sizes. Its placement is `IN_PLACE`, `OUT_OF_PLACE` or, for one file that serves both,
  `EITHER`.
- `search.search(calls, effort=QUICK)` gives a `Scores`. Its `ranked(size)` lists the
  `Scored(recipe, time_us)` that the runtime would select at that size, fastest first, and may be
  empty. Candidates that cannot win at a size are left out of it. `catalogue` has the efforts.
- `recipes.Recipe` is hashable, knows its own topology, target and placement, and prints as a short
  label.
- `judging.score(recipe, calls)` predicts the recipe's file on other `Calls` of the same rank count:
  a time for each size, which is infinite where the file is not selected or not safe there.
- `bundle.write_bundle(folder, entries, calls, notes=...)` writes `Entry(recipe, min_bytes,
  max_bytes, notes)`s of any collectives and rank counts for one target, and returns the manifest.
  Both bounds are inclusive. It refuses overlapping entries, more than `Target.max_files`, and
  a range above `deployment.largest_admissible`. `calls` are those that its page and its nccl-tests
  commands show, and `warnings` join its hazards. `storage.check_destination(folder, target)`
  fails early where it would.
- `ranges.best_spans(tables, most)` picks the best few files from tables of gains by size.
"""

from msl.tuner.tuning import tune

__all__ = ["tune"]
