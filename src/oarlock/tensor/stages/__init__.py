"""Tensors on the stages of a pipeline. Every rank runs the whole program, on placeholders for the other stages."""
