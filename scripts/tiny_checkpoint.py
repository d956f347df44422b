"""Write a small Qwen-Omni, Qwen3-TTS or Pocket TTS checkpoint with random weights, as released.

    python scripts/tiny_checkpoint.py qwen3-omni DIR
    omni-serve run --config qwen3-omni --model DIR --txt-prompts FILE --output-wav OUT

It writes random letters and makes noise, but runs the same code as the released model.
"""

import argparse
import sys
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts import tiny_pocket_tts, tiny_qwen3_tts, tiny_qwen_omni


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("family", choices=["qwen3-omni", "qwen2.5-omni", "qwen3-tts", "pocket-tts"])
    parser.add_argument("folder", type=Path)
    tts = parser.add_argument_group("qwen3-tts")
    tts.add_argument("--kind", choices=["base", "custom-voice", "voice-design"], default="base")
    tts.add_argument("--size", choices=["tiny", "0.6B", "1.7B"], default="tiny")
    args = parser.parse_args()
    if args.family != "qwen3-tts" and (args.kind, args.size) != ("base", "tiny"):
        parser.error("--kind and --size are for qwen3-tts")
    # Saving would delete the shards of a checkpoint that is there.
    if args.folder.exists() and (not args.folder.is_dir() or any(args.folder.iterdir())):
        parser.error(f"{args.folder} is not an empty folder")
    transformers.logging.set_verbosity_error()
    if args.family == "qwen3-tts":
        tiny_qwen3_tts.write(args.folder, args.kind.replace("-", "_"), args.size)
    elif args.family == "pocket-tts":
        tiny_pocket_tts.write(args.folder)
    elif args.family == "qwen3-omni":
        tiny_qwen_omni.write_qwen3(args.folder)
    else:
        tiny_qwen_omni.write_qwen25(args.folder)
    print(f"Wrote {args.folder}. Use it with: --config {args.family} --model {args.folder}")


if __name__ == "__main__":
    main()
