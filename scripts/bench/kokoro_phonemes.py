"""The share of words whose phonemes for Kokoro differ from those of its own front end, misaki.

    python3.11 -m venv .venv-misaki
    .venv-misaki/bin/pip install misaki phonemizer-fork espeakng-loader
    python scripts/bench kokoro-phonemes --peer-python .venv-misaki/bin/python

Each word is phonemized alone. The English words are those of four letters or more in
support/sentences.txt, and misaki's side is its lexicon. The other languages' words are those of
tests/text/languages.txt, and misaki's side is its own espeak.
"""

import argparse
import json
import re
import subprocess
import unicodedata
from pathlib import Path

import regex

from omni_serve.models.kokoro.phonemes import KokoroPhonemizer
from scripts.bench.support.report import Report

SUPPORT = Path(__file__).parent / "support"
CASES = Path(__file__).parents[2] / "tests/text/languages.txt"
OTHER_DIALECTS = {"es": "es", "fr": "fr", "hi": "hi", "it": "it", "pt": "pt-br"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peer-python", required=True, help="a Python that has misaki")
    parser.add_argument("--list", action="store_true", help="print the words that differ")


def words_by_dialect() -> dict[str, list[str]]:
    sentences = (SUPPORT / "sentences.txt").read_text(encoding="utf-8")
    english = sorted(set(re.findall(r"\b[a-z]{4,}\b", sentences)))
    words = {"en-us": english, "en": english}
    cases = CASES.read_text(encoding="utf-8")
    for language, section in re.findall(r"(?ms)^\[(\w+)\]$(.*?)(?=^\[)", cases):
        if language in OTHER_DIALECTS:
            spoken = " ".join(re.findall(r" => (.*)", section)).lower()
            words[OTHER_DIALECTS[language]] = sorted(
                set(regex.findall(r"[\p{L}\p{M}]{3,}", spoken))
            )
    return words


def without_stress(phonemes: str) -> str:
    return re.sub("[ˈˌ]", "", phonemes)


def run(args: argparse.Namespace, report: Report) -> None:
    peer = subprocess.run(
        [args.peer_python, SUPPORT / "peer/misaki_phonemes.py"],
        input=json.dumps(words_by_dialect()),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    phonemizer = KokoroPhonemizer(vocabulary={})
    report.table("Dialect", "Words", "Differ", "Differ in more than stress")
    for dialect, entries in json.loads(peer.stdout).items():
        num_different = 0
        num_different_in_sounds = 0
        for word, entry in entries.items():
            theirs = unicodedata.normalize("NFD", entry).replace("c\u0327", "ç")
            ours = phonemizer.phonemize(dialect, word)
            num_different += ours != theirs
            num_different_in_sounds += without_stress(ours) != without_stress(theirs)
            if args.list and ours != theirs:
                print(f"{word}: {ours}, not {theirs}")
        shares = [
            f"{count / len(entries):.1%}" for count in (num_different, num_different_in_sounds)
        ]
        report.row(dialect, len(entries), *shares)
