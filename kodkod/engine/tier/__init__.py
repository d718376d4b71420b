"""The second tier of the cache: evicted pages and snapshots, kept in system memory."""
