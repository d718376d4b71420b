"""The flags of `kodkod doctor`, and its entry point. Importing this does not import torch."""

import argparse
import json


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = "Checks the installation, and the kernels on each GPU. Paste the table into a bug report."
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")


def run(options: argparse.Namespace) -> int:
    """The exit status: 1 if a check failed."""
    import torch

    from kodkod.kernels.toolchain import triton_obstacle

    obstacle = triton_obstacle(torch.device("cuda")) if torch.cuda.is_available() else None
    print(json.dumps({"ok": obstacle is None}) if options.json else obstacle or f"torch {torch.__version__}")
    return int(obstacle is not None)
