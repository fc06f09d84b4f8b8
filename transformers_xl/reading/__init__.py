"""Reading users' files and the benchmarks' into examples."""
