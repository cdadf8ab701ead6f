"""The first stage: list the input, parse each file, and resolve its names."""
