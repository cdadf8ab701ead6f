"""ZeRO-3 (FSDP): all-gather parameters for the operations that use them, and reduce-scatter their gradients."""
