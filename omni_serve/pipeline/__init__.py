"""A pipeline's YAML, checked against its engines, and the routes that requests take through it.

`loader.load` is the way in. It parses each file (`document`), merges the files and the flags
(`layers`), validates the keys (`validation`), checks that the stages fit together (`wiring`), and
infers where requests enter (`tasks`). `routes.Routes` then gives each request its stages.
"""
