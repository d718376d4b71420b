"""The activations of a gated MLP. Each is x * sigmoid(a * x + b * x^3). Free of torch."""

import math
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]

GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
