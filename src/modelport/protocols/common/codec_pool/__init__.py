"""Read and write large bodies in other processes, so that small requests do not wait for them."""
