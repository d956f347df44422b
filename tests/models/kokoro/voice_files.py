"""Kokoro's voices from its makers' npm package, which has the same files as their repository."""

import subprocess
import tarfile


def fetch_voices(folder):
    """Returns the folder for `talker.engine_args.voices`."""
    subprocess.run(["npm", "pack", "--silent", "kokoro-js@1.2.1"], cwd=folder, check=True)
    with tarfile.open(next(folder.glob("*.tgz"))) as archive:
        archive.extractall(folder, filter="data")
    return folder / "package" / "voices"
