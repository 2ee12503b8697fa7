"""Where and how a kernel runs: device, dtype, compilation, sharding and batching."""
