"""The data plane: the transports that carry collectives and point-to-point messages."""
