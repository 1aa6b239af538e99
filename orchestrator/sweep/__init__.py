"""Plans a sweep as a dependency graph of steps, and runs each distinct step once."""
