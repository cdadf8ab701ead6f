"""The exceptions that oarlock raises. Each message names the cause and the fix."""


class OarlockError(RuntimeError):
    """The base of every error that oarlock raises itself."""


class MeshError(OarlockError, ValueError):
    """A mesh is malformed, or operands live on meshes that do not go together."""


class LayoutError(OarlockError, ValueError):
    """Placements or local shards do not fit the tensor or the mesh."""


class PlanError(LayoutError):
    """No plan could be made, or a plan's file is malformed, or it was made for another model or mesh."""


class UnsupportedError(OarlockError, NotImplementedError):
    """The call cannot be made to give its one-process answer."""


class CommError(OarlockError):
    """Ranks disagreed about a call or a value, or one of them failed or did not answer in time."""


class CheckpointError(OarlockError):
    """State could not be saved, loaded or initialised. Every rank raises it."""


class FallbackWarning(UserWarning):
    """An operation has no sharding rule, so its operands were gathered on every rank."""
