"""Who holds how much of each GPU, how much of that they use, and for how long."""
