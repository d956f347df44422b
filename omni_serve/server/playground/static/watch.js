// Polls the server for the pipeline and the last request. It is also how the page notices that
// the server is stopping, has gone, has come back, or wants a key.

import { byId, setText } from "./dom.js";
import { drawPipeline, updatePipeline } from "./pipeline.js";
import { apiKey, get } from "./server.js";
import { clearTimeline, cutOffTimeline, drawTimeline } from "./timeline.js";

const BUSY_MS = 250;
const IDLE_MS = 1000;

/** Ends the pause between two polls. */
export let wake = () => {};

/** `page` has `described(pipeline, languages)`, `reached({online, draining, refusal})`,
 *  `lastReply()` and `inCall()`. */
export async function watch(page) {
  let drawnPipeline;
  let settled;
  clearTimeline();
  for (;;) {
    let busy = false;
    try {
      const { pipeline, live, draining } = await get("playground/state");
      byId("key-dialog").close();
      const description = JSON.stringify(pipeline);
      if (description !== drawnPipeline) {
        const languages = await voiceLanguages();
        drawnPipeline = description;
        drawPipeline(pipeline.stages);
        page.described(pipeline, languages);
      }
      updatePipeline(live);
      const down = Object.values(live).some((stage) => !stage.healthy);
      if (draining) showConnection("stopping", "Server stopping");
      else if (down) showConnection("failed", "A stage is down");
      else showConnection("ready", "Connected");
      page.reached({ online: true, draining });

      const reply = page.lastReply();
      if (reply && reply !== settled && (await follow(reply, pipeline, page))) settled = reply;
      const working = Object.values(live).some(({ batches }) => batches.slice(-3).some(Boolean));
      busy = working || (reply && reply !== settled);
    } catch (error) {
      updatePipeline(null);
      cutOffTimeline();
      const refusal = error.status === 403 ? `The server refuses this page: ${error.message}.` : "";
      page.reached({ online: false, refusal });
      if (error.status === 401) {
        showConnection("starting", "Needs a key");
        await askForKey();
        continue;
      }
      console.warn(error);
      showConnection("failed", refusal ? "Not allowed" : "Reconnecting");
    }
    await new Promise((resolve) => {
      wake = busy ? () => {} : resolve;
      setTimeout(resolve, busy ? BUSY_MS : IDLE_MS);
    });
    // A hidden tab's socket holds up a server that is stopping, so that tab must learn of it too.
    if (document.hidden && !page.inCall()) {
      await new Promise((resolve) =>
        document.addEventListener("visibilitychange", resolve, { once: true }),
      );
    }
  }
}

async function voiceLanguages() {
  const { voices } = await get("v1/audio/voices");
  return new Map(voices.map(({ name, language }) => [name, language]));
}

/** Draws the reply's timeline, and says whether that is the last of it. */
async function follow(reply, pipeline, page) {
  const { id, heard, done } = reply;
  const query = new URLSearchParams({ id });
  if (heard) query.set("heard", heard);
  const timeline = id && (await get(`playground/timeline?${query}`));
  if (reply !== page.lastReply()) return true;
  // To fit the model's context, a reply may be tried again under the same id.
  if (timeline?.outcome === "failed" && !done) return false;
  if (timeline) {
    const names = pipeline.stages.map((stage) => stage.name);
    drawTimeline(timeline, names, Boolean(heard) && pipeline.transcribes);
    return timeline.outcome !== "running";
  }
  if (done) clearTimeline("The server has no record of the last request.");
  return done;
}

function showConnection(state, text) {
  byId("connection").dataset.state = state;
  setText(byId("connection"), text);
}

function askForKey() {
  const dialog = byId("key-dialog");
  const field = byId("key");
  byId("key-problem").textContent = apiKey.value ? "The server refused that key." : "";
  if (!dialog.open) dialog.showModal();
  field.select();
  return new Promise((resolve) => {
    // Escape closes any dialog, and nothing works without the key.
    dialog.onclose = () => dialog.showModal();
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      if (!field.value.trim())
        return setText(byId("key-problem"), "Type the key: spaces alone are not one.");
      dialog.onclose = null;
      byId("key-problem").textContent = "";
      apiKey.value = field.value.trim();
      resolve();
    };
  });
}
