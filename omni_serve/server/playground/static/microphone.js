// The microphone as a stream of PCM blocks, and what to tell someone who cannot open it.

import { RATE } from "./pcm.js";

const BLOCK_SECONDS = 0.032;

const ADVICE = {
  NotAllowedError:
    "The microphone is blocked. Allow it in this site's settings, by the address bar, and try again.",
  NotFoundError: "No microphone was found. Plug one in and try again.",
  NotReadableError: "The microphone cannot be read. Close any program that uses it and try again.",
};

/** Why this page can have no microphone, if that is so. */
export function microphoneProblem() {
  if (!isSecureContext) {
    return "Browsers give the microphone only to https pages and to localhost. To talk, forward the port (ssh -L) or put the server behind an https proxy.";
  }
  if (!navigator.mediaDevices?.getUserMedia || !window.AudioWorkletNode) {
    return "This browser cannot stream a microphone. To talk, use a current one.";
  }
  return null;
}

/** Calls `onBlock({pcm, peak})` until the function that it returns is called. */
export async function openMicrophone(onBlock, onLost) {
  // Not the player's context: Firefox connects a microphone only at the device's own rate.
  // With the default, smallest buffer, a busy machine drops pieces of words.
  const context = new AudioContext({ latencyHint: "playback" });
  let stream, capture;
  const close = () => {
    if (capture) capture.port.onmessage = null;
    for (const track of stream?.getTracks() ?? []) track.stop();
    context.close();
  };
  try {
    await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    // Without echo cancellation, a reply from the speakers would interrupt itself.
    const audio = { echoCancellation: true, noiseSuppression: true, channelCount: 1 };
    stream = await navigator.mediaDevices.getUserMedia({ audio });
    capture = new AudioWorkletNode(context, "capture", {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { rate: RATE, samples: RATE * BLOCK_SECONDS },
    });
    capture.port.onmessage = ({ data }) => onBlock(data);
    context.createMediaStreamSource(stream).connect(capture);
    stream.getAudioTracks()[0].onended = onLost;
    await context.resume();
  } catch (error) {
    close();
    throw new Error(ADVICE[error.name] ?? `The microphone cannot be opened: ${error.message}`);
  }
  return close;
}
