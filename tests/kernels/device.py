"""Where the kernel tests run: on a GPU if there is one, else in Triton's interpreter."""

import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
