"""Running transformers' models.

Every module here imports torch but those that the front process reads: `args`, `vocoder`,
`frames.talker` and `frames.utterance`.
"""
