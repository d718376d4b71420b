"""Times the EXL3 trellis search at every rate, on Gaussian tiles.

python -m benchmarks.viterbi [--device cuda] [--threads 1] [--tiles 512]
"""

import argparse
import time

import torch

from kodkod.kernels.reference.dequantize import codebook_values
from kodkod.kernels.viterbi import tile_search
from kodkod.quantize.exl3.trellis import RATES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tiles", type=int, default=512)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tiles = torch.randn(options.tiles, 256, generator=torch.Generator().manual_seed(0)).to(options.device)
    print("| Bits | ms a tile | Mean squared error |\n|---|---|---|")
    for rate, (gain, _) in RATES.items():
        search = tile_search("mul1", rate, options.device)
        search(tiles[:1])
        start = time.perf_counter()
        states = search(tiles * gain).cpu()
        seconds = time.perf_counter() - start
        error = (codebook_values("mul1", states.device)[states].float() / gain - tiles.cpu()).square().mean()
        print(f"| {rate:g} | {1000 * seconds / options.tiles:.3g} | {error:.3g} |")


if __name__ == "__main__":
    main()
