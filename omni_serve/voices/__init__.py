"""Voices as callers give them, and the folder that keeps them."""
