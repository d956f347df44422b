import numpy as np
import pytest

from omni_serve.engines import Job
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.models.whisper.decoding import Hypothesis, TimedPhrase
from omni_serve.models.whisper.engine import Whisper
from omni_serve.models.whisper.int8 import Int8Whisper
from omni_serve.models.whisper.transcriber import WhisperTranscriber
from omni_serve.types.request import Request
from scripts.bench.intelligibility import SENTENCES as SPOKEN_SENTENCES
from scripts.bench.intelligibility import edit_distance
from tests.models.driving import build, drive
from tests.speaking import MAN, RATE, WOMAN, french, silence, speak, wav, words

pytestmark = pytest.mark.models

MODEL = "openai/whisper-base"
SENTENCES = [
    "Good morning, how are you today?",
    "There is a small house behind the mountain.",
    "Please bring some bread and cheese from the market.",
    "My brother wants to learn the piano next year.",
    "We walked along the river until it was dark.",
]


@pytest.fixture(scope="module")
def engine():
    return build(Whisper, MODEL, dtype="auto", devices="cpu")


@pytest.fixture(scope="module")
def lecture():
    """No pause is longer than a breath, so the window's edge falls in the midst of the talk."""
    said = [(text, name) for name in (WOMAN, MAN) for text in SENTENCES]
    said = [*said, *said[:5]]
    audio = np.concatenate([speak(*one) for one in said])
    assert len(audio) > 31 * RATE
    return audio, " ".join(text for text, _ in said)


def text_of(run):
    assert run.error is None and run.finish_reason == "stop"
    return "".join(segment["text"] for segment in run.joined("segments"))


def transcribe(engine, audio, **options):
    return drive(engine, [[{"file": wav(audio), **options}]])[0]


def test_requests_share_steps_and_hear_what_they_would_alone(engine, monkeypatch):
    texts = [*SENTENCES[:2], "Yes.", "Thank you."]
    files = [[{"file": wav(speak(text))}] for text in texts]
    alone, sizes = drive(engine, files, batch=1), []
    decode = Int8Whisper.decode

    def counting(model, calls):
        sizes.append(sum(call.state.length > 0 for call in calls))
        return decode(model, calls)

    monkeypatch.setattr(Int8Whisper, "decode", counting)
    together = drive(engine, files, every=1)
    assert max(sizes) == len(texts)
    assert [words(text_of(run)) for run in together] == [words(text) for text in texts]
    assert [run.chunks for run in together] == [run.chunks for run in alone]


def test_int8_gets_at_most_half_a_point_more_words_wrong_than_float32(engine):
    lines = SPOKEN_SENTENCES.read_text(encoding="utf-8").splitlines()[:24]
    clips = [speak(line, (WOMAN, MAN)[index % 2]) for index, line in enumerate(lines)]
    files = [[{"file": wav(np.pad(clip, RATE // 5))}] for clip in clips]
    num_words = len(words(" ".join(lines)))

    def error_rate(engine):
        heard = [words(text_of(run)) for run in drive(engine, files, batch=len(files))]
        return sum(map(edit_distance, map(words, lines), heard)) / num_words

    in_float32 = error_rate(build(Whisper, MODEL, dtype="float32", devices="cpu"))
    assert in_float32 < 0.05
    assert error_rate(engine) <= in_float32 + 0.005


def test_a_long_file_loses_and_doubles_no_word_and_resumes_after_any_chunk(engine, lecture):
    audio, text = lecture
    whole = transcribe(engine, audio)
    assert words(text_of(whole)) == words(text)
    times = [t for segment in whole.joined("segments") for t in (segment["start"], segment["end"])]
    assert times == sorted(times) and times[-1] == pytest.approx(len(audio) / RATE, abs=0.5)
    (rest,) = drive(engine, [[{"file": wav(audio)}]], sent=whole.marks[:2])
    assert whole.chunks[1]["segments"] and rest.chunks == whole.chunks[2:]


def test_a_file_that_is_too_long_to_keep_decoded_gives_the_same_chunks(
    engine, lecture, monkeypatch
):
    audio, _ = lecture
    kept = transcribe(engine, audio)
    monkeypatch.setattr("omni_serve.models.whisper.request._MAX_KEPT_SAMPLES", 20 * RATE)
    assert transcribe(engine, audio).chunks == kept.chunks


def test_a_sentence_that_is_said_four_times_is_written_four_times(engine):
    once = np.pad(speak("Why do cats always sit on the one book you need?", MAN), RATE // 5)
    run = transcribe(engine, np.tile(once, 4))
    assert text_of(run).count("one book you need") == 4 and not run.joined("warnings")


def test_a_sentence_that_the_model_copies_under_new_times_gives_way_to_what_was_said(
    engine, monkeypatch
):
    extend, copied = Hypothesis.extend, []

    def copying(hypothesis, logits):  # as it does with muffled speech
        token = extend(hypothesis, logits)
        if hypothesis.finished and not copied:
            copied.extend(hypothesis.phrases[0].tokens)
            hypothesis.phrases = [TimedPhrase(at, at + 100, copied) for at in (0, 100, 200)]
        return token

    monkeypatch.setattr(Hypothesis, "extend", copying)
    run = transcribe(engine, np.concatenate([np.pad(speak(text), 4000) for text in SENTENCES[1:3]]))
    assert words(text_of(run)) == words(" ".join(SENTENCES[1:3]))
    assert "lost its way" in run.joined("warnings")[0]


def test_words_have_the_times_at_which_they_are_said_and_cost_nothing_unasked(engine, monkeypatch):
    said = ["Monday,", "Tuesday,", "Wednesday."]
    clips = [np.pad(speak(word), (0, RATE // 2)) for word in said]
    ends = np.cumsum([len(clip) / RATE for clip in clips])
    run = transcribe(engine, np.concatenate(clips), words=True)
    timed = [word for segment in run.joined("segments") for word in segment["words"]]
    assert " ".join(word["text"] for word in timed) == text_of(run).strip()
    assert [word["start"] for word in timed] == pytest.approx([0, *ends[:-1]], abs=0.2)
    assert [word["end"] for word in timed] == pytest.approx(ends - 0.6, abs=0.25)
    monkeypatch.delattr(WhisperTranscriber, "_align")
    assert text_of(transcribe(engine, np.concatenate(clips))) == text_of(run)


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        (
            "en",
            ' "Well-known," he said - twice ...',
            ['"Well-known,"', "he", "said", "- twice ..."],
        ),
        ("ja", "\u9b31\u3001\u72ac\u3002", ["\u9b31\u3001", "\u72ac\u3002"]),
    ],
)
def test_a_word_keeps_its_punctuation_and_whole_characters(engine, language, text, expected):
    vocabulary = engine._batcher.vocabulary
    tokens = vocabulary._tokenizer.encode(text, add_special_tokens=False).ids
    assert [
        vocabulary.decode(w).strip() for w in vocabulary.split_words(tokens, language)
    ] == expected


@pytest.mark.parametrize("pause", [0.5, 30])
def test_each_part_is_written_in_its_own_language(engine, pause):
    run = transcribe(engine, np.r_[speak(SENTENCES[4]), silence(pause), french()])
    assert words(text_of(run))[:9] == words(SENTENCES[4]) and "une grande maison" in text_of(run)
    assert next(chunk["language"] for chunk in run.chunks if "language" in chunk) == "en"


@pytest.mark.parametrize(("odds", "expected"), [(3, "en"), (6, "ko")])
def test_only_strong_evidence_overturns_the_likely_language(engine, monkeypatch, odds, expected):
    decode, task = Int8Whisper.decode, engine._batcher.vocabulary.task_tokens

    def leaning(model, calls):
        logits = decode(model, calls)
        logits[:, task("ko")[0]] = logits[:, task("en")[0]] + odds
        return logits

    monkeypatch.setattr(Int8Whisper, "decode", leaning)
    assert transcribe(engine, speak("Yes."), likely_language="en").chunks[0]["language"] == expected


def test_an_utterance_does_not_share_a_step_with_a_long_file(engine, lecture):
    for id, audio in {"long": lecture[0], "short": speak("Yes.")}.items():
        engine.open(Job(Request(id=id), frozenset()))
        engine.add(id, {"file": wav(audio)})
    assert engine.step(["long"]).ids == ["long"]  # the chunk that lowers its rank
    assert engine.select(["short", "long"], 1) == ["short"]
    engine.drop("long"), engine.drop("short")


def test_times_are_those_of_the_speech_amid_silence(engine):
    first, second = speak(SENTENCES[1]), speak(SENTENCES[4], MAN)
    run = transcribe(engine, np.concatenate([silence(7), first, silence(40), second, silence(9)]))
    assert words(text_of(run)) == words(f"{SENTENCES[1]} {SENTENCES[4]}")
    one, two = len(first) / RATE, len(second) / RATE
    times = [t for segment in run.joined("segments") for t in (segment["start"], segment["end"])]
    assert times == pytest.approx([7, 7 + one, 47 + one, 47 + one + two], abs=0.5)


@pytest.mark.parametrize("gain", [1, 0.05])
def test_one_word_before_a_pause_neither_hides_what_follows_nor_lasts_until_then(engine, gain):
    run = transcribe(
        engine, np.concatenate([speak("Hello."), silence(8), speak(SENTENCES[4]) * gain])
    )
    assert words(text_of(run)) == words(f"Hello. {SENTENCES[4]}")
    assert run.joined("segments")[0]["end"] < 1


def noises():
    time = np.arange(2 * RATE) / RATE
    white = np.random.default_rng(0).normal(0, 0.05, len(time))
    notes = 220 * 2 ** (time * 3 // 1 * 5 % 12 / 12)
    return {
        "silence": silence(35),
        "one sample": white[:1],
        "white": white,
        "rumble": np.cumsum(white) / 100,
        "waves": white * (1.1 + np.sin(9 * time)),
        "beeps": 0.3 * np.sin(2765 * time) * (time % 1 < 0.4),
        "tune": sum(np.sin(6.28 * n * notes * time) / n for n in (1, 2, 3))
        * np.exp(-(time * 3 % 1) * 3)
        / 10,
    }


@pytest.mark.parametrize("kind", noises())
def test_what_is_not_speech_gives_no_text(engine, kind):
    assert text_of(transcribe(engine, noises()[kind])) == ""


def test_faint_speech_is_heard(engine):
    assert words(text_of(transcribe(engine, speak(SENTENCES[1]) / 200))) == words(SENTENCES[1])


@pytest.mark.parametrize("hertz", [0, 50, 60])
def test_speech_keeps_its_words_and_its_times_under_a_louder_hum(engine, hertz):
    speech = speak(SENTENCES[1])
    audio = np.pad(speech, RATE // 2)
    hum = 10 * speech.std() * np.cos(2 * np.pi * hertz * np.arange(len(audio)) / RATE)
    run = transcribe(engine, (audio + hum) / 4)
    assert words(text_of(run)) == words(SENTENCES[1])
    (segment,) = run.joined("segments")
    times = segment["start"], segment["end"]
    assert times == pytest.approx((0.5, 0.5 + len(speech) / RATE), abs=0.3)


def test_speech_that_the_model_passes_over_is_heard_on_its_own(engine, monkeypatch):
    audio = np.concatenate([speak(text) for text in SENTENCES[1:4]])
    extend, skipped = Hypothesis.extend, []

    def skipping(
        hypothesis, logits
    ):  # as it does, now and then, with a faint voice among loud ones
        token = extend(hypothesis, logits)
        if hypothesis.finished and not skipped:
            skipped.append(hypothesis.phrases.pop(1))
        return token

    monkeypatch.setattr(Hypothesis, "extend", skipping)
    run = transcribe(engine, audio)
    assert skipped and words(text_of(run)) == words(" ".join(SENTENCES[1:4]))
    times = [t for segment in run.joined("segments") for t in (segment["start"], segment["end"])]
    assert times == sorted(times)


def test_the_language_is_the_models_choice_unless_one_is_given(engine, monkeypatch):
    audio, vocabulary, fed = speak("Good morning."), engine._batcher.vocabulary, []
    assert transcribe(engine, audio).chunks[0]["language"] == "en"
    decode, german, dutch = (
        Int8Whisper.decode,
        vocabulary.task_tokens("de"),
        vocabulary.task_tokens("nl"),
    )

    def hears_german(model, calls):  # the voices at hand speak only English
        fed.extend(token for call in calls for token in call.tokens)
        logits = decode(model, calls)
        logits[:, german[0]] += 100
        return logits

    monkeypatch.setattr(Int8Whisper, "decode", hears_german)
    assert transcribe(engine, audio).chunks[0]["language"] == "de" and german[0] in fed
    assert (
        transcribe(engine, audio, language="Dutch").chunks[0]["language"] == "nl"
        and dutch[0] in fed
    )
    assert vocabulary.language_code("nb-NO") == "no"
    with pytest.raises(InvalidRequest, match="no language 'xx'"):
        transcribe(engine, audio, language="xx")
    engine.drop("0")


def test_a_prompt_gives_the_spelling_of_a_name(engine):
    audio = speak("I met Catherine at the station.")
    assert "Kathryn" not in text_of(transcribe(engine, audio))
    prompt = "long ago " * 500 + "<|endoftext|> Kathryn is my friend. Kathryn lives here."
    assert "Kathryn" in text_of(transcribe(engine, audio, prompt=prompt))


def test_a_model_that_loops_is_stopped_and_the_caller_is_told(engine, monkeypatch):
    decode, (word,) = Int8Whisper.decode, engine._batcher.vocabulary.prompt_tokens("again", 9)[1:]

    def stuck(*arguments):
        logits = decode(*arguments)
        logits[:, word] += 100
        return logits

    monkeypatch.setattr(Int8Whisper, "decode", stuck)
    run = transcribe(engine, speak("Yes."))
    assert text_of(run) == " again" and "lost its way" in run.joined("warnings")[0]


def test_earlier_turns_are_not_heard_again(engine, monkeypatch):
    turn = {"role": "user", "content": [{"type": "audio", "data": wav(speak("Good morning."))}]}
    (first,) = drive(engine, [[{"messages": [turn]}]])
    monkeypatch.delattr(Int8Whisper, "encode")
    (second,) = drive(engine, [[{"messages": [turn, {"role": "user", "content": "And?"}]}]])
    assert words(first.joined("messages")[0]["content"]) == ["good", "morning"]
    assert second.joined("messages")[0] == first.joined("messages")[0]


def test_many_tiny_clips_take_many_steps(engine):
    parts, steps = [{"type": "audio", "data": wav(silence(0.01))}] * 50, []
    (run,) = drive(engine, [[{"messages": [{"role": "user", "content": parts}]}]], batches=steps)
    assert run.finish_reason == "stop" and len(steps) > 80


def test_the_bad_one_among_several_clips_is_named(engine):
    parts = [{"type": "audio", "data": data} for data in (wav(silence(1)), b"notes")]
    (run,) = drive(engine, [[{"messages": [{"role": "user", "content": parts}]}]])
    assert str(run.error).startswith("audio 2 of 2: cannot decode")


def test_another_kind_of_model_is_refused_by_name():
    with pytest.raises(ConfigError, match="llama model, not a Whisper"):
        build(Whisper, "HuggingFaceTB/SmolLM2-135M-Instruct")
