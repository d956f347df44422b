// Building elements. Strings only ever become text nodes, so nothing a model writes is markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function icon(name) {
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  const use = document.createElementNS(SVG_NAMESPACE, "use");
  use.setAttribute("href", `#i-${name}`);
  svg.setAttribute("aria-hidden", "true");
  svg.append(use);
  return svg;
}

/** Sets CSS variables: the page's security policy forbids `style` attributes. */
export function styled(target, variables) {
  for (const [name, value] of Object.entries(variables))
    target.style.setProperty(`--${name}`, value);
  return target;
}

/** Leaves equal text alone, or a screen reader would announce it again. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export const unseen = (text) => element("span", "unseen", text);

export const stageColour = (index) => `var(--stage-${index % 4})`;

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  const decimals = seconds < 10 ? 2 : 1;
  return `${seconds.toFixed(decimals)} s`;
}
