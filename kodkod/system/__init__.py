"""Files, memory, logs, units and progress bars."""
