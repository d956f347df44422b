// The stages, as the server describes them, each with its state and its batch sizes.

import { byId, element, setText, stageColour, styled, unseen } from "./dom.js";

/** A stage shows the first of these states that one of its replicas has. */
const STATES = ["ready", "waking", "asleep", "starting", "restarting", "failed", "unknown"];

const rows = new Map();

export function drawPipeline(stages) {
  rows.clear();
  const items = stages.map((stage, index) => {
    const row = {
      state: element("span", "state"),
      size: element("b"),
      history: element("div", "history"),
    };
    const chained = stage.source !== null && stage.source === stages[index - 1]?.name;
    const facts = [
      stage.source && !chained && `from ${stage.source}`,
      stage.model?.split("/").at(-1),
      stage.engine,
    ];
    const about = element("p", "about note", facts.filter(Boolean).join(" · "));
    about.title = [stage.engine, stage.model].filter(Boolean).join(": ");
    row.item = element(
      "li",
      chained ? "stage chained" : "stage",
      element("div", "", element("h3", "", stage.name), row.state, about),
      row.history,
      element("p", "batch", unseen("Batch size "), row.size, ` / ${stage.max_batch_size}`),
    );
    rows.set(stage.name, row);
    return styled(row.item, { stage: stageColour(index) });
  });
  byId("pipeline").replaceChildren(...items);
}

/** `live` is null while the server is out of reach. */
export function updatePipeline(live) {
  // One scale for all stages, with room above a lone request.
  const top = Math.max(2, ...Object.values(live ?? {}).flatMap((stage) => stage.batches));
  for (const [name, row] of rows) {
    const { replicas = ["unknown"], healthy = 0, batches = [] } = live?.[name] ?? {};
    // The newest tick has only just begun, so the one before it counts too.
    const size = Math.max(0, ...batches.slice(-2));
    let state = STATES.find((candidate) => replicas.includes(candidate));
    if (state === "ready" && size) state = "working";
    const count = replicas.length > 1 ? `, ${healthy} of ${replicas.length} healthy` : "";
    row.state.dataset.state = state;
    setText(row.state, state + count);
    setText(row.size, live ? String(size) : "–");
    row.item.classList.toggle("working", state === "working");
    if (row.history.children.length !== batches.length) {
      row.history.replaceChildren(...batches.map(() => element("i")));
    }
    batches.forEach((batch, at) => styled(row.history.children[at], { size: batch / top }));
  }
}
