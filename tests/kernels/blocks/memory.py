"""What a block-quantized matrix really takes."""

from kodkod.kernels.gpu.tuned.repack import repack_blocks
from tests.kernels.device import unlaunched


def held(weights):
    """The bytes that the tuned kernels allocate, with the order and the bias. No other backend takes more."""
    with unlaunched():
        data, _ = repack_blocks(weights)
    assert sum(tensor.nbytes for tensor in weights.by_column.values()) <= data.nbytes
    return data.nbytes + weights.order.nbytes + (0 if weights.bias is None else weights.bias.nbytes)
