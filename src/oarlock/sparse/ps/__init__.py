"""Parameter servers: tables sharded over RPC workers."""
