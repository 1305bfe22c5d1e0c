"""Order, rank split and read schedule: arrays in, arrays out. No I/O, no threads."""
