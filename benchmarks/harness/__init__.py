"""What the benchmarks share: flags, caches, engines in processes of their own, taking turns, and the table."""
