"""The back end for MSCCL XML, as microsoft/msccl, its Azure fork and RCCL load it."""
