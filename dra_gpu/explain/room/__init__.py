"""What `make-room` works out: which pods must go so that a pending one can run."""
