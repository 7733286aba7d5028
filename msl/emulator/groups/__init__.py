"""Stand-ins for torch.distributed's groups, meshes and DTensor, with all ranks in one process."""
