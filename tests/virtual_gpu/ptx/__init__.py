"""Runs the PTX that Triton compiles on the CPU, checks every access and finds races.

A fault names the tensor, the thread, both instructions and their source lines. Its kind is one of:

    outside, misaligned       an access or prefetch that leaves its tensor, or its alignment
    shared-outside            shared memory past its size
    unwritten, in-flight      shared memory that was never written, or is used before `cp.async` is waited for
    shared-race, warp-race,   two warps or programs use a place, one of them writing, with nothing to order them
    program-race
    stale                     an `.nc` load of what the launch, or the one that it depends on, wrote
    lane-race                 lanes that store different values in one place
    early                     before its wait, a dependent launch shares a tensor with an earlier one, and one writes
    divergent, endless        a barrier that some threads miss; a program that does not end
"""
