"""Short-lived keys that open Realtime and nothing else."""

import asyncio
import base64
import json
import random
import string
import time
from dataclasses import replace

import httpx
import numpy as np
import openai
import pytest
from openai.types.realtime import ClientSecretCreateResponse
from starlette.exceptions import HTTPException
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_serve.audio.encode import wav
from omni_serve.server.client_secrets import ClientSecret, SecretSealer
from tests.server.engines import Mimic
from tests.server.live import ROOT, serving
from tests.server.realtime.client import audio, joined, session

API_KEY = "ek_an-api-key-that-looks-like-a-secret"
ROUTE = "/v1/realtime/client_secrets"
SETTINGS = {"type": "realtime", "instructions": "Sell bread.", "output_modalities": ["text"]}


class TaggedMimic(Mimic):
    abilities = replace(Mimic.abilities, changes_voice=True)


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """A server whose model clones, with two stored voices and a folder of media."""
    folder = tmp_path_factory.mktemp("voices")
    flags = ["--api-key", API_KEY, "--voices-dir", str(folder), "--allow-media-folder", str(ROOT)]
    flags.append(f"--set=vocoder.engine={__name__}:TaggedMimic")
    tone = wav((8000 * np.sin(np.arange(96_000) / 10)).astype("<i2").tobytes(), 24_000)
    with (
        serving(*flags, config=str(ROOT / "tests/server/cloning.yaml")) as server,
        httpx.Client(base_url=server.url, headers=bearer(API_KEY), timeout=60) as server.http,
    ):
        for name in ("annabel", "bernard"):
            form = {"name": name, "consent": "yes", "ref_text": "A tone."}
            reply = server.http.post("/v1/audio/voices", data=form, files={"audio_sample": tone})
            reply.raise_for_status()
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def mint(server, **session):
    return server.http.post(ROUTE, json={"session": session}).raise_for_status().json()["value"]


def as_a_page(secret):
    return {"subprotocols": ["realtime", f"openai-insecure-api-key.{secret}"]}


def refusal(server, secret):
    with pytest.raises(InvalidStatus) as caught, session(server, **as_a_page(secret)):
        pass
    assert caught.value.response.status_code == 401
    return json.loads(caught.value.response.body)["error"]["message"]


def sealed_elsewhere(api_key, seconds_left):
    secret = ClientSecret(int(time.time()) + seconds_left, SETTINGS, None)
    return asyncio.run(SecretSealer(api_key).seal(secret))


def random_words(num_chars):
    return "".join(random.Random(0).choices(string.ascii_lowercase + " ", k=num_chars))


def test_the_sdk_makes_a_secret_that_opens_sessions_with_its_settings(keyed):
    sdk = openai.OpenAI(base_url=f"{keyed.url}/v1", api_key=API_KEY)
    raw = sdk.realtime.client_secrets.with_raw_response.create(
        expires_after={"anchor": "created_at", "seconds": 60}, session=SETTINGS
    )
    secret = ClientSecretCreateResponse.model_validate_json(raw.content, strict=True)
    assert raw.headers["cache-control"] == "no-store" and not secret.model_extra
    assert secret.value.startswith("ek_") and secret.session.instructions == "Sell bread."
    assert secret.expires_at == pytest.approx(time.time() + 60, abs=20)
    default = sdk.realtime.client_secrets.create()
    assert default.expires_at == pytest.approx(time.time() + 600, abs=20)

    for options in (as_a_page(secret.value), {"additional_headers": bearer(secret.value)}):
        with session(keyed, **options) as client:
            assert client.session["output_modalities"] == ["text"]
            client.add("Hello")
            assert client.inspect()["messages"][0]["content"] == "Sell bread."
            assert client.update(instructions="Sell cake.")["instructions"] == "Sell cake."
    with session(keyed, additional_headers=bearer(API_KEY)) as client:
        assert client.session["instructions"] == ""

    content = base64.urlsafe_b64decode(secret.value[3:] + "==")
    assert b"bread" not in content and API_KEY.encode() not in content
    assert secret.value[3:20] not in keyed.log and "bread" not in keyed.log


def test_a_secret_may_be_for_transcription(keyed):
    reply = keyed.http.post(ROUTE, json={"session": {"type": "transcription"}})
    secret = ClientSecretCreateResponse.model_validate_json(reply.content, strict=True)
    with session(keyed, **as_a_page(secret.value)) as client:
        assert client.session["type"] == secret.session.type == "transcription"


def test_a_secret_opens_no_other_route_and_cannot_make_another(keyed):
    secret = mint(keyed)
    paths = keyed.http.get("/openapi.json").json()["paths"]
    routes = [(verb, path) for path, verbs in paths.items() for verb in verbs if verb != "get"]
    assert ("post", ROUTE) in routes
    for verb, path in [*routes, ("get", "/playground/state")]:
        reply = keyed.http.request(verb, path, json={}, headers=bearer(secret))
        assert reply.status_code == 401, path
    assert "annabel" not in keyed.http.get("/v1/audio/voices", headers=bearer(secret)).text
    with pytest.raises(InvalidStatus, match="401"):
        url = f"ws://127.0.0.1:{keyed.port}/v1/audio/speech/stream"
        connect(url, proxy=None, **as_a_page(secret)).close()


def test_a_secret_works_wherever_the_api_key_is_the_same_and_until_it_expires(keyed):
    with session(keyed, **as_a_page(sealed_elsewhere(API_KEY, 600))) as client:
        assert client.session["instructions"] == "Sell bread."
    assert "expired" in refusal(keyed, sealed_elsewhere(API_KEY, 0))
    assert "not made with" in refusal(keyed, sealed_elsewhere(None, 600))


def test_no_change_to_a_secret_leaves_it_valid():
    async def check():
        sealer = SecretSealer("key")
        for instructions in ("a", "ab", "abc"):  # These end in each amount of spare bits.
            secret = ClientSecret(2**40, {"instructions": instructions}, "alloy")
            text = await sealer.seal(secret)
            assert await sealer.open(text) == secret
            changed = {text[:end] for end in range(len(text))} | {text + "=", text + "é"}
            for index in range(len(text)):
                changed |= {text[:index] + char + text[index + 1 :] for char in "ABCD_."}
            for other in changed - {text}:
                with pytest.raises(HTTPException, match="401"):
                    await sealer.open(other)

    asyncio.run(check())


def test_the_holder_gets_no_stored_voice_but_the_secrets_own_and_none_of_the_servers_files(keyed):
    with session(keyed, **as_a_page(mint(keyed, audio={"output": {"voice": "bernard"}}))) as client:
        assert audio(client.ask("Hello"))
        errors = []
        for voice in ("annabel", "ANNABEL", "bernard+annabel", "nobody"):
            client.send("response.create", response={"audio": {"output": {"voice": voice}}})
            errors.append(client.receive("error")["error"]["message"])
        assert all(error.endswith("the secret allows bernard") for error in errors)

        image = {"type": "input_image", "image_url": (ROOT / "docs/playground.png").as_uri()}
        item = {"type": "message", "role": "user", "content": [image]}
        client.send("conversation.item.create", item=item)
        assert "--allow-media" in client.receive("error")["error"]["message"]

    with session(keyed, **as_a_page(mint(keyed))) as client:
        client.send("response.create")
        assert client.receive("error")["error"]["message"].endswith("secret names none")


def test_a_tag_reaches_no_stored_voice_but_the_secrets_own(keyed):
    secret = mint(keyed, audio={"output": {"voice": "bernard"}}, allow_voice_tags=True)
    with session(keyed, "tts-1", **as_a_page(secret)) as client:
        assert audio(client.ask("[voice:bernard] Hello"))
        failed = client.ask("[voice:annabel] Hello")[-1]["response"]["status_details"]
        assert failed["error"]["message"] == "a tag names the unknown voice 'annabel'"


def test_long_instructions_fit_in_a_secret_up_to_a_stated_limit(keyed):
    instructions = random_words(68_000)
    reply = keyed.http.post(ROUTE, json={"session": {"instructions": instructions}}).json()
    assert len(reply["value"]) > 55_000 and "proxy" in reply["warnings"][0]
    with session(keyed, **as_a_page(reply["value"])) as client:
        assert client.session["instructions"] == instructions
    reply = keyed.http.post(ROUTE, json={"session": {"instructions": random_words(90_000)}})
    assert reply.status_code == 400 and "the limit is 60000" in reply.text


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"expires_after": {"seconds": 9}}, "expires_after.seconds"),
        ({"expires_after": {"seconds": 7201}}, "expires_after.seconds"),
        ({"expires_after": {"anchor": "now"}}, "expires_after.anchor"),
        ({"session": {"audio": {"output": {"voice": "nobody"}}}}, "session.audio.output.voice"),
        ({"session": {"voice": "alloy"}}, "session.voice"),
        ({"session": {"instructions": 7}}, "session.instructions"),
    ],
)
def test_bad_settings_are_refused_when_the_secret_is_made(keyed, body, param):
    reply = keyed.http.post(ROUTE, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_without_an_api_key_a_secret_still_carries_its_settings(server, http):
    reply = http.post(ROUTE, json={"session": SETTINGS | {"model": "tts-1"}}).json()
    assert "no API key" in reply["warnings"][0]
    with session(server, **as_a_page(reply["value"])) as client:
        assert joined(client.ask("inspect", output_modalities=["audio"])) == "inspect"
    assert "expired" in refusal(server, sealed_elsewhere(None, 0))


def test_a_webrtc_call_is_told_where_to_go(client):
    with pytest.raises(openai.BadRequestError, match="LiveKit or Pipecat"):
        client.realtime.calls.create(sdp="v=0")
    with pytest.raises(openai.BadRequestError, match="WebSocket /v1/realtime"):
        client.realtime.calls.hangup("rtc_1")
