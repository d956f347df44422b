// One request across the stages: when each worked on it, and when its first audio left.

import { byId, duration, element, stageColour, styled, unseen } from "./dom.js";

/** The arguments of the last drawing, if its request was still running. */
let running = null;

export function clearTimeline(reason = "Send a message to see when each stage worked on it.") {
  running = null;
  byId("first-audio").replaceChildren();
  byId("timeline").replaceChildren(element("p", "note", reason));
}

/** The server is out of reach, so a request that was running will report no end. */
export function cutOffTimeline() {
  if (!running) return;
  const { timeline, names, spoken } = running;
  drawTimeline({ ...timeline, outcome: "lost" }, names, spoken);
}

/** `names` are the pipeline's stages, in order. */
export function drawTimeline(timeline, names, spoken) {
  const { outcome, seconds, first_audio: first, stages } = timeline;
  running = outcome === "running" ? { timeline, names, spoken } : null;
  const total = Math.max(seconds, 0.01);
  const at = (moment, className, ...children) =>
    styled(element("span", className, ...children), { at: moment / total });
  const axis = (...labels) => {
    const row = element("div", "axis", element("div", "track", ...labels));
    row.setAttribute("aria-hidden", "true");
    return row;
  };

  const lanes = stages.map(({ name, spans, steps, seconds: busy, batch }) => {
    const bars = spans.map(([start, end]) =>
      styled(at(start, "span"), { length: (end - start) / total }),
    );
    const detail =
      `from ${duration(spans[0][0])} to ${duration(spans.at(-1)[1])}, ` +
      `${steps} ${steps === 1 ? "step" : "steps"}, largest batch ${batch}`;
    const lane = element(
      "li",
      "lane",
      element("span", "name", name),
      element("div", "track", ...bars, first === null ? "" : at(first, "marker")),
      element("span", "busy", unseen(`${detail}, busy for `), duration(busy)),
    );
    lane.title = `${name}: ${detail}`;
    return styled(lane, { stage: stageColour(names.indexOf(name)) });
  });

  const origin = spoken ? "from the start of transcription" : "from its arrival at the server";
  const ending = {
    running: "Running for",
    done: "Done in",
    cancelled: "Stopped after",
    failed: "Failed after",
    lost: "Cut off after",
  }[outcome];
  byId("first-audio").replaceChildren(
    ...(first === null ? [] : ["First audio ", element("b", "", duration(first))]),
  );
  byId("timeline").replaceChildren(
    axis(first === null ? "" : at(first, "flag", "first audio")),
    element("ol", "", ...lanes),
    axis(...ticks(total).map((tick) => at(tick, "", label(tick)))),
    element(
      "p",
      "note",
      `${ending} ${duration(seconds)}, ${origin}. On the right: each stage's time at work.`,
    ),
  );
}

function label(tick) {
  if (tick === 0) return "0";
  return tick < 0.1 ? duration(tick) : `${tick} s`;
}

/** At most five round moments. */
function ticks(total) {
  const power = 10 ** Math.floor(Math.log10(total / 4));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => total / size < 5);
  return Array.from({ length: Math.floor(total / step) + 1 }, (_, index) =>
    Number((index * step).toPrecision(3)),
  );
}
