"""Runs a pipeline: its processes, routing, scheduling and supervision. It names no model.

Read `messages.py` first, then `request_state.py` and `front/router.py` for the front process, and
`scheduler.py` and `stage/worker.py` for a stage. None of those does any I/O.
"""
