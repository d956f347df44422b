"""Batch work on the public client: prompt files and documents in, a folder of results out."""
