"""Mixed churn under faults. docs/reliability.md describes the run."""
