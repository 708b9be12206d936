"""Running jobs. Start with `worker`, the claim loop, and `execution`, which is one job."""
