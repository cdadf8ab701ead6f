"""Run a translated program: its inputs, its values, its steps and its control flow."""
