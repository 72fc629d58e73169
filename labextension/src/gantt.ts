// Draws the timeline of one training step: what each stage did, and when.

import { element, legendEntry } from "./dom";
import type { GanttSpec } from "./frame";

const milliseconds = (seconds: number) => `${+(1000 * seconds).toPrecision(3)} ms`;

export function drawGantt(root: HTMLElement, spec: GanttSpec | null): void {
  root.replaceChildren();
  if (!spec) return;
  const caption = element("dlnb-caption", root);
  element("dlnb-title", caption, spec.title);
  element("dlnb-readout", caption);
  for (const [action, colour] of Object.entries(spec.colours)) {
    if (spec.spans.some((span) => span[1] === action)) legendEntry(caption, colour, action).disabled = true;
  }
  const longest = Math.max(...spec.rows.map((name) => name.length));
  const tracks = spec.rows.map((name) => {
    const row = element("dlnb-row", root);
    element("dlnb-label", row, name).style.minWidth = `${longest}ch`;
    return element("dlnb-track", row);
  });
  const length = Math.max(...spec.spans.map((span) => span[4]));
  for (const [row, action, chunk, start, end] of spec.spans) {
    const bar = element("dlnb-span", tracks[row]);
    bar.style.left = `${(100 * start) / length}%`;
    bar.style.width = `${(100 * (end - start)) / length}%`;
    bar.style.backgroundColor = spec.colours[action] ?? "grey";
    bar.title = `${action}, chunk ${chunk + 1}: ${milliseconds(end - start)}`;
  }
}
