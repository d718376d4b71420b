"""Every scheme that a format can produce."""

from kodkod.kernels.ops.blocks.schemes import SCHEMES, integers

EVERY_SCHEME = SCHEMES | {
    scheme.name: scheme
    for bits, group in ((2, 16), (3, 64), (4, 128), (5, 32), (6, 256), (8, 32768))
    for scheme in (integers(bits, group, zeros=False), integers(bits, group, zeros=True))
}
