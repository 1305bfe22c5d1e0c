"""Dataset, Reader, and the threads that carry out a plan."""
