"""Sharding propagation: from a call on DistTensors to a call on their shards."""
