"""Save state on any mesh and load it on any other, with no rank ever holding more than its own part."""

from oarlock.checkpoint.format.index import exists
from oarlock.checkpoint.hf.write import save_pretrained
from oarlock.checkpoint.loading import load_state_dict
from oarlock.checkpoint.meta_init import materialize
from oarlock.checkpoint.saving import save_state_dict

__all__ = ["exists", "load_state_dict", "materialize", "save_pretrained", "save_state_dict"]
