"""Runs a Schedule with one process for each rank, on torch.distributed."""
