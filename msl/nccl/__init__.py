"""NCCL 2.19.3's own decisions: its channels, trees, chunks and tuning model."""
