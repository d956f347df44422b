"""The entry point of a stage's process, which the launchers start."""

from omni_serve.runtime.imports import without_garbage_collection

with without_garbage_collection():
    from omni_serve.runtime.stage.process import main

main()
