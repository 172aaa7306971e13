"""What every other part may use: errors, the cache, progress, processes and the machine's limits."""
