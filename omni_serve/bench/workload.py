"""Decides, from a seed alone, when the simulated clients arrive and what they ask for."""

import random
from dataclasses import dataclass

_SENTENCES = (
    "The morning train left the station so quietly that nobody on the platform noticed it go.",
    "She keeps a notebook by the window and writes down every bird that visits the garden.",
    "After a week of steady rain the river had risen almost to the old stone bridge.",
    "We agreed to meet outside the library and then walk together to the evening market.",
    "My grandfather could repair almost anything with a length of wire and a little patience.",
    "The recipe says to let the dough rest in a warm corner until it doubles in size.",
    "Nobody remembers who first painted the lighthouse red, but it has stayed that way since.",
    "If you follow the narrow path behind the school you will come to a quiet orchard.",
    "The orchestra tuned their instruments while the last few guests were finding their seats.",
    "He had planned to read for an hour, but the story kept him awake until sunrise.",
    "Your parcel has left our warehouse and should reach you before the end of the week.",
    "A thin layer of frost covered the fields when the farmers came out to start work.",
    "The museum has opened a new room that shows how people once travelled across the desert.",
    "Learning a language takes time, and the first real conversation is always the hardest one.",
    "They carried the heavy table up three flights of stairs without stopping once to rest.",
    "Every summer the whole village gathers by the lake to watch the wooden boats race.",
    "Please remember to close the gate behind you so that the sheep cannot wander away.",
    "The captain studied the clouds for a long moment before he gave the order to sail.",
    "Our neighbours have started growing tomatoes on the roof, and the results are very good.",
    "By the time the lights came back on, the children had fallen asleep on the sofa.",
)
_QUESTIONS = (
    "Tell me about {}.",
    "What is interesting about {}?",
    "Why do people study {}?",
    "How would you explain {} to a child?",
    "What should I know about {}?",
    "Can you describe {}?",
)
_TOPICS = (
    "volcanoes, rainbows, honey bees, the moon, glaciers, old castles, whales, thunderstorms, "
    "bicycles, coral reefs, libraries, deserts, comets, penguins, rivers, steam trains, forests, "
    "earthquakes, violins, elephants, magnets, tides, lighthouses, butterflies, pyramids, clouds, "
    "telescopes, wolves, bridges, mushrooms, submarines, owls, windmills, fossils, caves, maps"
)


def crowd(size: int, within: float, seed: int) -> list[float]:
    """Returns `size` arrival times, the first at 0 and the rest at random in `within` seconds."""
    rng = random.Random(seed)
    later = [rng.uniform(0, within) for _ in range(size - 1)]
    return [0.0, *sorted(later)]


def poisson(rate: float, seconds: float, seed: int) -> list[float]:
    """Returns Poisson arrival times from 0. A seed gives one pattern, which `rate` only scales."""
    rng = random.Random(seed)
    times = [0.0]
    while True:
        arrival = times[-1] + rng.expovariate(1) / rate
        if arrival >= seconds:
            return times
        times.append(arrival)


def texts(route: str, count: int, seed: int) -> list[str]:
    """Returns passages of about 16 s for the speech route, and short questions for the others.

    The texts differ from each other, so that a server gains nothing from a cache of results.
    """
    rng = random.Random(f"texts {seed}")
    if route == "speech":
        return [" ".join(rng.sample(_SENTENCES, 3)) for _ in range(count)]
    questions = [form.format(topic) for form in _QUESTIONS for topic in _TOPICS.split(", ")]
    rng.shuffle(questions)
    return [questions[index % len(questions)] for index in range(count)]


@dataclass(frozen=True)
class RequestTemplate:
    """The settings that every request of a run has in common."""

    route: str = "speech"
    """One of "speech", "chat" (for text and audio) and "text" (for chat without audio)."""
    model: str | None = None
    voice: str = "alloy"
    system_prompt: str = "You are a helpful voice assistant. Answer in a few short sentences."
    max_tokens: int = 48
    temperature: float = 0.7
    top_p: float = 0.9

    @property
    def path(self) -> str:
        if self.route == "speech":
            return "/v1/audio/speech"
        return "/v1/chat/completions"

    def body(self, text: str, seed: int) -> dict[str, object]:
        """Returns the JSON body of the request for `text`."""
        if self.route == "speech":
            model = self.model or "tts-1"
            return {"model": model, "input": text, "voice": self.voice, "response_format": "pcm"}
        messages = []
        if self.system_prompt:
            messages.append({"role": "system", "content": self.system_prompt})
        messages.append({"role": "user", "content": text})
        body: dict[str, object] = {
            "model": self.model or "gpt-4o-audio-preview",
            "messages": messages,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": seed,
            "stream": True,
        }
        if self.route == "text":
            body["modalities"] = ["text"]
            body["stream_options"] = {"include_usage": True}
        else:
            body["modalities"] = ["text", "audio"]
            body["audio"] = {"voice": self.voice, "format": "pcm16"}
        return body
