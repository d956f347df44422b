#!/usr/bin/env python3
"""The same as `omni-serve run`, under the name that vLLM-Omni's users know."""

import sys

from omni_serve.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "run")
    sys.exit(main())
