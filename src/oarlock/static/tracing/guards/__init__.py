"""Guards: the conditions on Python state under which a trace may run again."""
