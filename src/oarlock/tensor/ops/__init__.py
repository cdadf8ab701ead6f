"""The calls that need code of their own, beyond a sharding rule."""
