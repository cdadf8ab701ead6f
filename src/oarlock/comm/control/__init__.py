"""The control plane: how ranks meet, agree, and learn that one of them has failed."""
