"""Listeners who play what a server sends them, and what they would have heard."""
