"""The NVLinks in the text of `nvidia-smi topo -m`."""

import re

from msl.diagnostics import ArgumentError, bad_call
from msl.topology.links import Topology

_UNDERLINE = r"\x1b?\[[04]m"
_CELL = r"X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC"


def nvlink_only(nvidia_smi_topo: str | None = None) -> Topology:
    """A link of k wherever the text has `NVk`. Without text, it runs `nvidia-smi topo -m`."""
    text = _ask_driver() if nvidia_smi_topo is None else nvidia_smi_topo
    rows = _gpu_rows(re.sub(_UNDERLINE, "", text).replace("\ufeff", ""))
    links = [[0] * len(rows) for _ in rows]
    for first, row in enumerate(rows):
        for second, cell in enumerate(row[: first + 1]):
            # Only a row's last cell can be glued to the CPU list, and that is above the diagonal.
            mirror = rows[second][first]
            glued = first == len(rows) - 1 and mirror.startswith(cell)
            if (cell == "X") != (first == second) or (mirror != cell and not glued):
                raise _unreadable(
                    f"GPU{first} to GPU{second} is {cell}, and GPU{second} to GPU{first} {mirror}"
                )
            if cell.startswith("NV"):
                links[first][second] = links[second][first] = int(cell[2:])
    return Topology("NVLinkOnly", links, node_count=1)


def _gpu_rows(text: str) -> list[list[str]]:
    found = re.findall(rf"^\s*GPU(\d+)[^\S\n]*((?:(?:{_CELL})[^\S\n]*)+)", text, re.MULTILINE)
    if not found:
        raise _unreadable("no row has the form `GPU0  X  NV12 ...`")
    columns = {int(number) for number in re.findall(r"GPU(\d+)", text)}
    if [int(number) for number, _ in found] != list(range(len(columns))):
        listed = ", ".join(f"GPU{number}" for number, _ in found)
        raise _unreadable(f"it names {len(columns)} GPUs, but its rows are {listed}")
    rows = [re.findall(_CELL, cells)[: len(found)] for _, cells in found]
    for number, row in enumerate(rows):
        if len(row) < len(rows):
            raise _unreadable(f"the row of GPU{number} has {len(row)} of {len(rows)} cells")
    return rows


def _unreadable(cause: str) -> ArgumentError:
    return bad_call("bad-topology", f"this is not the text of `nvidia-smi topo -m`: {cause}")


def _ask_driver() -> str:
    import subprocess

    try:
        return subprocess.check_output(["nvidia-smi", "topo", "-m"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        problem = f"`nvidia-smi topo -m` failed ({error}); pass its text to nvlink_only()"
        raise bad_call("bad-topology", problem) from None
