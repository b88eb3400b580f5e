"""Many independent problems at once: in chunks, over devices, and resumably."""
