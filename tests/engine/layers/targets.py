"""Where a test loads a lone layer."""

from kodkod.engine.devices.placement import Context
from kodkod.engine.layers.interface import CachePlan, LoadTarget
from kodkod.engine.layers.rotary import RotaryTables
from kodkod.protocol.types import CacheMode, Pools


def load_target(kernels, collectives=None, offload=None, slots=0):
    caches = CachePlan(CacheMode(), Context(0, 0), Pools(states=slots), RotaryTables(0, kernels.device, 0))
    return LoadTarget(kernels, caches, collectives, offload)
