"""Tensors that are spread over processes: `DTensor` shards, FSDP2, and resharding."""
