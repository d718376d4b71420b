"""Running one step of a model: input buffers and graphs.

Each segment on a GPU is captured for batches of 1, 2, 4, 8, 16, 24 and so on up to `max_batch_size`, plus any drafts.

- A graph reads all that varies from one buffer (`inputs.py`), and padding uses the dummy page.
- Offloaded experts and n-grams cut a graph in pieces, with the CPU's work between them (`graph_break`).
- Results are copied out of the graphs' shared memory pool, so graphs can be replayed in any order.
- Each graph is replayed once at load and compared with the eager result. If that or the capture fails, steps run
  eagerly.

An eager run hides capture bugs, so `graphs.py` can also record and replay the reference kernels on a CPU, for tests. It
refuses `.item()` and shapes that depend on data, and a baked-in value shows as a difference.

A segment on the CPU's own kernels uses the same tape for speed. It records each batch size when that first occurs, at
the price of about four steps, since padding would cost a CPU real work.
"""
