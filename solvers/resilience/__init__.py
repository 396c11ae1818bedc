"""Surviving the loss of ranks: checksums, parity, checkpoints on disk, and ULFM."""
