"""The intermediate representation: a `torch.fx` graph, its types, its verifier and its printer."""
