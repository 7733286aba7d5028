"""Schedules for the viewer's tests, and the data that a page holds."""

import json

from lxml import etree, html

from msl import compile_program
from msl.algorithms.allgather_ring import allgather_ring
from tests.support.handmade import block, step, swap_and_add, two_ranks

FULL_FIFOS = swap_and_add(cnt=4)
RECEIVES_FIRST = two_ranks(block(step("r", dst="s0"), step("s"), step("re", "s0"), talks=True))
RACE = two_ranks(block(step("s"), step("r", dst="s0"), talks=True), block(step("re", "s0")))
UNMATCHED = two_ranks(
    block(step("s"), step("s"), talks=True), other=[block(step("r", dst="s0"), talks=True)]
)
WRONG = two_ranks(block(step("s"), step("r"), talks=True))
NO_SUCH_PEER = swap_and_add().replace('send="1"', 'send="7"')
OUT_OF_BOUNDS = swap_and_add().replace('dstbuf="s" dstoff="0"', 'dstbuf="s" dstoff="99"')
WAITS = two_ranks(
    block(step("s"), step("r", dst="s0", hasdep=1), talks=True),
    block(step("re", "s0", wait=(0, 1))),
)

RING = """
from msl import AllReduce, Buffer, Program, chunk, fully_connected

with Program("ring", fully_connected(4), AllReduce(4, 4, inplace=True)):
    for index in range(4):
        c = chunk(index, Buffer.input, index)
        for hop in range(1, 4):
            c = chunk((index + hop) % 4, Buffer.input, index).reduce(c)
        for hop in range(3):
            c = c.copy((index + hop) % 4)
"""

LONG_ROUTE = """
from msl import AllGather, Buffer, Program, chunk, fully_connected

with Program("long", fully_connected(24), AllGather(24, 1, inplace=False)):
    for rank in range(24):
        c = chunk(rank, Buffer.input, 0)
        for hop in range(24 * (11 if rank == 0 else 1)):
            c = c.copy((rank + hop) % 24, Buffer.output, rank)
"""


def files_in(text):
    return json.loads(html.fromstring(text).get_element_by_id("data").text)["files"]


def wrong_on_rank_two(chunks):
    """An allgather of five ranks, in which only the last chunk of rank 2 ends wrong."""
    algo = etree.fromstring(compile_program(allgather_ring(ranks=5)).xml.encode())
    algo.set("maxBytes", "65536")
    for element in algo.iter():
        for name in "nchunksperloop", "i_chunks", "o_chunks", "srcoff", "dstoff", "cnt":
            if name in element.attrib:
                element.set(name, str(int(element.get(name)) * (chunks // 5)))
    [last] = algo.xpath("gpu[@id='2']/tb[last()]")
    stray = step("cpy", "o0", f"o{chunks - 1}")
    last.append(etree.fromstring(f'<step s="{len(last)}" {stray}/>'))
    return etree.tostring(algo, encoding="unicode")
