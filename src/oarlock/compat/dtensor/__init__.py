"""DTensor's API and conventions, on DistTensors."""
