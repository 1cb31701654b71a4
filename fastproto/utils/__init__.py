"""Argument checks, names of methods, progress bars and torch.distributed."""
