"""Small shared libraries with the strings and functions of the real ones, and a PyTorch's files."""

import shutil
import subprocess

import pytest

STRINGS = {
    "msccl": ["NCCL_TOPO_DUMP_FILE", "NCCL version 2.12.12.MSCCL.0.7.4", "MSCCL_XML_FILES"],
    "azure": ["NCCL_TOPO_DUMP_FILE", "NCCL version 2.23.4", "MSCCL_ALGO_DIR", "NCCL_MSCCL_ENABLE"],
    "rccl": ["NCCL_TOPO_DUMP_FILE", "RCCL version : 2.21.5", "MSCCL_ALGO_DIR", "RCCL_MSCCL_ENABLE"],
    "stock": ["NCCL_TOPO_DUMP_FILE", "NCCL version 2.27.3+cuda12.9"],
    "bare-rccl": ["NCCL_TOPO_DUMP_FILE", "RCCL version : 2.28.3"],
    "plug-in": ["MSCCL_ALGO_DIR"],
}
STRINGS["rccl-mscclpp"] = [*STRINGS["rccl"], "MSCCL++: Enabled! Msg size threshold=%zu"]


def build(path, source, *options):
    if not (shutil.which("cc") and shutil.which("ldd")):
        pytest.skip("needs a C compiler and ldd")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-fPIC", "-o", path, "-x", "c", "-", "-x", "none", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def nccl_source(kind):
    """Its `ncclKind` tells a test which library a process really got."""
    strings = ", ".join(f'"{text}"' for text in STRINGS[kind])
    source = (
        f'const char *strings[] = {{{strings}}};\nconst char *ncclKind() {{ return "{kind}"; }}\n'
    )
    return source + ("void ncclCommWindowRegister() {}\n" if kind == "stock" else "")


def library(folder, kind):
    soname = "librccl.so.1" if "rccl" in kind else "libnccl.so.2"
    return build(folder / kind / soname, nccl_source(kind), "-shared", f"-Wl,-soname,{soname}")


def linked_to(nccl):
    """With an RPATH, as in PyTorch's wheels, which LD_LIBRARY_PATH does not override."""
    return nccl, f"-Wl,--disable-new-dtags,-rpath,{nccl.parent}"


def torch(folder, nccl=None, registers_windows=False):
    """A package whose `kind` is that of the NCCL it got. Without `nccl`, it has its own copy."""
    source = "const char *ncclKind();\n" if nccl else nccl_source("stock")
    source += "const char *kind() { return ncclKind(); }\n"
    if registers_windows:
        source += "void ncclCommWindowRegister(); void f() { ncclCommWindowRegister(); }\n"
    options = linked_to(nccl) if nccl else ()
    binary = build(folder / "torch/lib/libtorch_cuda.so", source, "-shared", *options)
    (folder / "torch/__init__.py").write_text(
        f"import ctypes\nfunction = ctypes.CDLL({str(binary)!r}).kind\n"
        "function.restype = ctypes.c_char_p\nkind = function().decode()\n"
    )
    return folder
