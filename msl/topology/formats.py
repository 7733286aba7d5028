"""Tells the formats of a machine's description apart, and reads each."""

import os
import re

from msl.diagnostics import printable
from msl.support.inputs import read_text
from msl.topology.machine import ERROR_CODE, MachineSpec, bad_topology
from msl.topology.nvidia_smi import has_gpu_rows, read_nvidia_smi
from msl.topology.rocm_smi import has_rocm_tables, read_rocm_smi


def read_machine(file: str) -> MachineSpec:
    """Reads a file in any of the formats, which its content tells apart."""
    text = read_text(file, "a topology file", ERROR_CODE)
    stem = "stdin" if file == "-" else os.path.splitext(os.path.basename(file))[0]
    name = printable(stem)[:100]
    is_table = _is_pasted_table(text)
    has_keys = re.search(r"""(?m)^[ \t]*+["']?(version|gpus|name)["']?[ \t]*=""", text)
    if has_keys and not is_table and not re.match(r"\s*<", text):
        from msl.topology.machine_file import read_machine_file

        return read_machine_file(text, file, name)
    if not is_table and (re.match(r"\s*<", text) or "<system" in text):
        from msl.topology.nccl_xml import read_nccl_xml

        return read_nccl_xml(text, file, name)
    if has_rocm_tables(text) or ("ROCm System Management" in text and not has_gpu_rows(text)):
        return read_rocm_smi(text, file, name)
    if re.search(r"GPU\d", text):
        return read_nvidia_smi(text, file, name)
    formats = (
        "a machine file, NCCL or RCCL topology XML, "
        "or the text of `nvidia-smi topo -m` or `rocm-smi --showtopo`"
    )
    problem = "this file describes no machine" if text.strip() else "this file is empty"
    raise bad_topology(problem, file, 0, f"give {formats}")


def _is_pasted_table(text: str) -> bool:
    """Whether `text` has a tool's table outside of XML, and of TOML's comments and strings.

    The start of the text cannot decide, as a pasted shell prompt can look like XML or TOML.
    """
    if re.search(r"<system[\s/>]", text) and re.search(r"<(cpu|pci)\b", text):
        return False
    bare = re.sub(r"""(?m)#.*|=[ \t]*+["'{].*""", "", text)
    return has_gpu_rows(bare) or has_rocm_tables(bare)
