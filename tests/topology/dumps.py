"""Writes NCCL's topology XML for tests, and measures the machine that msl reads from it."""

import networkx

SWITCHED = '<nvlink target="fffffff:ff:ff.0" count="18" tclass="0x068000"/>'


def element(tag, *children, **attributes):
    given = "".join(f' {key.rstrip("_")}="{value}"' for key, value in attributes.items())
    return f"<{tag}{given}>{''.join(children)}</{tag}>"


def system(*cpus):
    return element("system", *cpus, version=1)


def cpu(*children, numa=0, **attributes):
    return element("cpu", *children, numaid=numa, **attributes)


def pci(bus, *children, kind="0x060400", speed=64, **attributes):
    """A device whose link carries `speed` GB/s, a multiple of 2."""
    link = {"link_speed": "16.0 GT/s PCIe", "link_width": speed // 2}
    return element("pci", *children, busid=bus, class_=kind, **link | attributes)


def gpu(rank, *links, speed=64, bus=None, ids=None, **attributes):
    inner = element("gpu", *links, rank=rank, **{"sm": 90} | attributes)
    return pci(bus or f"00:a{rank}.0", inner, kind="0x030200", speed=speed, **ids or {})


def net(name, gigabits, **attributes):
    return element("net", name=name, speed=gigabits * 1000, **{"dev": 0, "port": 1} | attributes)


def card(bus, *nets, kind="0x020700", **attributes):
    return pci(bus, element("nic", *nets), kind=kind, **attributes)


def port(number, gigabits, **attributes):
    return card(f"00:c{number}.0", net(f"p{number}", gigabits), **attributes)


def sockets(*names, gigabits=10):
    """Interfaces that are on no PCI device."""
    return element("nic", *(net(name, gigabits, port=0) for name in names))


def egress(node):
    """The GB/s that a node can send to another like it, all its GPUs together."""
    graph = networkx.DiGraph(node.joined(2).graph)
    for rank in range(node.ranks):
        graph.add_edge("from", rank)
        graph.add_edge(node.ranks + rank, "to")
    return networkx.maximum_flow_value(graph, "from", "to", capacity="bandwidth")


def used_nics(node):
    return {nic.name: nic.gpus for nic in node.machine.nics if nic.gpus}
