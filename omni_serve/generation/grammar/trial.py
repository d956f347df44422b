"""Compiles a grammar in a process of its own first, where it can be stopped and may crash.

This file is also that process's program, so it imports little.
"""

import resource
import signal
import subprocess
import sys
import threading

CPU_SECONDS = 1.0
STACK_BYTES = 2 << 20
"""A quarter of what a thread usually has, ours and vLLM's alike."""


def obstacle(grammar: str) -> str | None:
    """The limit that compiling it would pass, if any. Mere mistakes in it are not reported."""
    program = [sys.executable, "-P", __file__]
    ended = subprocess.run(program, input=grammar.encode(), capture_output=True)
    if ended.returncode > 0:
        raise RuntimeError(f"cannot try a grammar: {ended.stderr.decode(errors='replace')[-300:]}")
    if ended.returncode == -signal.SIGPROF:
        return f"it takes more than the limit of {CPU_SECONDS:g} s to compile"
    if ended.returncode:
        return (
            f"it nests too deeply to compile within the limit of {STACK_BYTES >> 20} MiB of stack"
        )
    return None


if __name__ == "__main__":
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    text = sys.stdin.buffer.read().decode()
    threading.stack_size(STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    threading.Thread(target=LLMatcher.validate_grammar, args=(text,)).start()
