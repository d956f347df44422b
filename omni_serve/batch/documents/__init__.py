"""Reads books and articles as paragraphs to be said."""
