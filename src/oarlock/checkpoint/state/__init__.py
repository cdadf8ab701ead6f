"""The state that users save and load: tensors, modules, optimizers and other stateful objects."""
