"""A throw-away, real, one-node Kubernetes cluster for the demo and the tests. Start at `cluster.Cluster`."""
