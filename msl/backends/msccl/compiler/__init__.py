"""The compiler for MSCCL XML, which turns a Trace into a Schedule.

`scheduler.run_stages` calls the stages in this order:

    lay out      layout.py       gives each instance its share of every buffer
    level        levels.py       finds what must precede each move, and how early it can start
    merge        merging.py      joins moves of adjacent chunks into one
    lower        lowering.py     rewrites the moves for which the target has no step
    place        placement/      gives each step a threadblock and a channel
    order        ordering.py     sorts the steps of each threadblock
    synchronize  sync.py         adds the waits between threadblocks
    replicate    replication.py  copies the threadblocks for each instance

"Fit" (fit.py) is the loop that repeats place, order and synchronize under successive strategies,
until the schedule is within the target's limits and cannot deadlock.
"""
