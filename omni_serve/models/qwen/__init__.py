"""Qwen3-Omni and Qwen2.5-Omni, each as a thinker, a talker and a vocoder.

`thinker`, `talker` and `vocoder` hold the engines, and import no torch until one is built.
"""
