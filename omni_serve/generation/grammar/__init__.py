"""Structured output: grammars for JSON schemas and tool calls."""
