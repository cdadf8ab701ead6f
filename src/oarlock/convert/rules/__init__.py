"""Rule tables: what they say, and how they are loaded. The built-in ones are YAML, in `convert/tables`."""
