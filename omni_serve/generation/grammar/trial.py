"""Compiles a large grammar in a process of its own, where it can be stopped or crash safely.

This file is also that process's program, so it imports little.
"""

import resource
import signal
import subprocess
import sys
import threading

CPU_SECONDS = 1.0
STACK_BYTES = 2 << 20
"""This is a quarter of the stack that a thread usually has, in our process and in vLLM's."""


def exceeded_limit(grammar: str) -> str | None:
    """Describe the limit that compiling the grammar exceeds, or return None if it exceeds none.

    Mere mistakes in the grammar are not reported here.
    """
    command = [sys.executable, "-P", __file__]
    process = subprocess.run(command, input=grammar.encode(), capture_output=True)
    if process.returncode == 0:
        return None
    if process.returncode > 0:
        error = process.stderr.decode(errors="replace")
        raise RuntimeError(f"cannot try a grammar: {error[-300:]}")
    if process.returncode == -signal.SIGPROF:
        return f"it takes more than the limit of {CPU_SECONDS:g} s to compile"
    return f"it nests too deeply to compile within the limit of {STACK_BYTES >> 20} MiB of stack"


if __name__ == "__main__":
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    text = sys.stdin.buffer.read().decode()
    threading.stack_size(STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    threading.Thread(target=LLMatcher.validate_grammar, args=(text,)).start()
