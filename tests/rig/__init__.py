"""Real servers, a faulty network and the released code, for tests, benchmarks and `make chaos`."""
