"""Primitives that say where or how values are held, and leave them as they are."""

from ...registry import ANY_ORDER, harmless, structure
from ..definitions import Definition, Kind

_ANNOTATIONS = {
    "copy": harmless(),
    "device_put": harmless("devices", "srcs", "copy_semantics"),
    "layout_constraint": harmless("layout"),
    "name": harmless("name"),
    "nonbatchable": harmless("msg", "allow_constant_across_batch"),
    "nondifferentiable_backward": harmless("msg", "symbolic"),
    "nontraceable": harmless("name"),
    "pvary": harmless("axes"),
    "random_clone": harmless(),
    "reshard": harmless("dst_sharding", "concrete_mesh", reduction_order=ANY_ORDER),
    "sharding_constraint": harmless(
        "sharding", "layout", "context_mesh", "unconstrained_dims"
    ),
    "stage": harmless(),
    "stop_gradient": harmless(),
}

for _name, _accepted in _ANNOTATIONS.items():
    structure(_name, accepts=_accepted)(lambda eqn: Definition(Kind.IDENTITY))
