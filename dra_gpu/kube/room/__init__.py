"""Carries out the plans of `make-room`, with the caller's own rights."""
