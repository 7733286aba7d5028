"""NCCL 2.19.3's own channels, chunking and tuning model."""
