"""The back end for the JSON execution plans of MSCCL++."""
