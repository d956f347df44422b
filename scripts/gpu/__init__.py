"""The trials of scripts/gpu_check.py. Each module that it names has `async def run(trial)`."""
