"""Automatic parallelisation, as in Alpa: choose every layout of a model by an integer linear program (ILP)."""
