"""The Python API: AsyncOmni, Omni and Stream. The command line and the server are built on it."""
