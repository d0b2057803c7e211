"""State and I/O: the monitor, the run store, sinks, diagnosis and comparison."""
