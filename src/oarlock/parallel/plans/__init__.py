"""Sharding plans: their data, their files, and how a model is made to follow one."""
