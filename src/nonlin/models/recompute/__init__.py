"""Recomputation: saved tensors are dropped, and the calls that made them run again in backward."""
