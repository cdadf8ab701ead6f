"""Choose every layout of a model by an integer program, and make the model follow the result."""
