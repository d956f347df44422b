"""The load generator of `omni-serve bench`, whose simulated clients play what a server sends."""
