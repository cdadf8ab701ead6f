"""Record one call of a function as a graph, with guards that say when it still holds."""
