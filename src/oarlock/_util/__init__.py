"""Plumbing that every package shares. Importing it never imports torch."""
