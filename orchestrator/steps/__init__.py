"""The units of work of a sweep. Each step runs in a new process and writes its result to the store."""
