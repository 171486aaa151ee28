"""The parent's side of `dra_gpu.node.hardware`: child processes, discovery, verdicts and their files."""
