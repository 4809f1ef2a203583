"""From a checked call to a prepared kernel: the registry, the selector and the caches."""
