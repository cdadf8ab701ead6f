"""Every change that oarlock makes to torch once it is in use. Each checks that it took hold, as it is made."""

from oarlock._torch import versions
from oarlock._torch.patches.calls import (
    accept_node_stand_ins,
    allow_foreach,
    allow_in_weights_only_load,
    before_backward_to_inputs,
    before_data_assignment,
    intercept_dtensor_method,
    intercept_encoder,
    intercept_gradcheck,
    intercept_scripts,
    intercept_transforms,
    noting_data,
    outrank_jagged,
)
from oarlock._torch.patches.functions import intercept_apply
from oarlock._torch.patches.training import (
    after_every_scale,
    after_every_step,
    after_parameters_given,
    also_unscale,
    around_dataset_iterators,
    around_every_zero_grad,
    before_ddp_forward,
    before_every_optimizer_load,
    before_every_step,
    on_submodule_assigned,
    on_worker_info_read,
    watch_joins,
)

__all__ = [
    "accept_node_stand_ins",
    "after_every_scale",
    "after_every_step",
    "after_parameters_given",
    "allow_foreach",
    "allow_in_weights_only_load",
    "also_unscale",
    "around_dataset_iterators",
    "around_every_zero_grad",
    "before_backward_to_inputs",
    "before_data_assignment",
    "before_ddp_forward",
    "before_every_optimizer_load",
    "before_every_step",
    "intercept_apply",
    "intercept_dtensor_method",
    "intercept_encoder",
    "intercept_gradcheck",
    "intercept_scripts",
    "intercept_transforms",
    "noting_data",
    "on_submodule_assigned",
    "on_worker_info_read",
    "outrank_jagged",
    "watch_joins",
]

versions.make_adagrad_lazy()
