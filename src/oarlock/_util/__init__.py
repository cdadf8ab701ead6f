"""Plumbing that every package shares. Nothing here imports torch."""
