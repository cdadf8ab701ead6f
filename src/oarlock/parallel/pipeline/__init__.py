"""Pipeline parallelism: cut a model into stages, and run microbatches through them by a schedule."""
