"""Small two-rank XML files, written step by step."""


def step(kind, src="i0", dst="i0", cnt=1, wait=(-1, -1), hasdep=0):
    return (
        f'type="{kind}" srcbuf="{src[0]}" srcoff="{src[1:]}" dstbuf="{dst[0]}" dstoff="{dst[1:]}" '
        f'cnt="{cnt}" depid="{wait[0]}" deps="{wait[1]}" hasdep="{hasdep}"'
    )


def block(*steps, talks=False, chan=0):
    return steps, talks, chan


def two_ranks(*blocks, other=None, chunks=1, **header):
    """A file whose ranks both run `blocks`, unless rank 1 is given `other` ones."""
    header = {
        "name": "test",
        "proto": "Simple",
        "nchannels": 2,
        "nchunksperloop": chunks,
        "ngpus": 2,
        "coll": "allreduce",
        "inplace": 1,
        "outofplace": 0,
        "minBytes": 0,
        "maxBytes": 1 << 28,
    } | header
    lines = ["<algo " + " ".join(f'{name}="{value}"' for name, value in header.items()) + ">"]
    for rank, own_blocks in enumerate((blocks, other or blocks)):
        lines.append(f'<gpu id="{rank}" i_chunks="{chunks}" o_chunks="{chunks}" s_chunks="40">')
        for number, (steps, talks, chan) in enumerate(own_blocks):
            peer = 1 - rank if talks else -1
            lines.append(f'<tb id="{number}" send="{peer}" recv="{peer}" chan="{chan}">')
            lines += [f'<step s="{position}" {text}/>' for position, text in enumerate(steps)]
            lines.append("</tb>")
        lines.append("</gpu>")
    return "\n".join([*lines, "</algo>\n"])


def swap_and_add(cnt=1, **header):
    steps = step("s", cnt=cnt), step("r", dst="s0", cnt=cnt), step("re", "s0", cnt=cnt)
    return two_ranks(block(*steps, talks=True), chunks=cnt, **header)


def local(*blocks, **header):
    return two_ranks(*blocks, coll="custom", **header)
