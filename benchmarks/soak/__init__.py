"""Loads its own server with mixed requests and faults, and judges each reply. See docs/internals/testing.md.

python -m benchmarks.soak [--model FOLDER] [--requests N] [--clients N] [--kills N] [--swaps N] [--seed N]

--seed fixes the requests, but not their timing. --mtp makes the first model a recurrent one with an MTP head. The exit
status is 1 unless:

- Each answer, or its start, equals that of a second engine that serves one request at a time, with no drafts and no
  second tier. Logprobs may differ by 0.05, and up to three tokens at ties.
- Each error is explicit, and comes from an invalid request or a kill. Nothing hangs or restarts by itself.
- No page stays held. After 300 requests, no process grows by over 8 MB, and descriptors and threads do not pile up.
- Some guess is accepted and, from 200 requests, the second tier saves some tokens.
- SIGTERM gives status 0, no process outlives the server, and the log has no traceback.
"""
