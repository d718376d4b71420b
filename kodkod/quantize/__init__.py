"""Writing quantized checkpoints.

1. The weights are read once, to refuse damaged ones early, and the calibration text is prepared.
2. One backward pass gives each matrix output a *sensitivity* (`sensitivity.py`). That makes each matrix's *harm*, the
   divergence that quantizing it adds, comparable without trial quantizations.
3. Sensitivities and the inputs' Hessians predict each width's harm. Bits go where they save most.
4. Blocks are quantized in order, each on the outputs of the saved blocks before it, so a resumed run sees the same
   inputs.

For matrices that write to the residual, a token counts relative to the residual's size, or the huge first token would
be all that calibration sees.

A layer's experts share one layout for each of gate, up and down, but each has its own Hessians (`moments.py`). `--fast`
uses fixed harms instead of calibration (`exl2/fast.py`).
"""
