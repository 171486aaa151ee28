"""The real agent, without its threads, in a make-believe cluster."""
