"""What each pod really uses of its GPUs, and what happens to one that uses too much."""
