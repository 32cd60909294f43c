"""Readers, the memory-mapped client store, partitions and preprocessing."""
