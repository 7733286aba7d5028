"""The protocols by which NCCL, and the runtimes built on it, move data between GPUs."""

PROTOCOLS = "Simple", "LL", "LL128"
