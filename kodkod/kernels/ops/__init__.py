"""The types and interfaces of each operation, which every backend implements.

To add an operation:

1. Put its types in `kernels/ops/`, and a field on `Backend`.
2. Define it in PyTorch in `kernels/reference/`.
3. Fill the field in `backend.py` of `kernels/reference/`, `kernels/cpu/` and `kernels/gpu/`. Any may name the
   reference's function.
4. Write its self-check in `kernels/checks/`, ending in `check_results`, and a `Kernels` method in
   `kernels/dispatch.py`. Stepping down and its warnings follow.
5. Add a case to `commands/doctor/cases.py`, and each Triton kernel to `tests/kernels/gpu/test_every_kernel.py`.
"""
