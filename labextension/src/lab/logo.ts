import { LabIcon } from "@jupyterlab/ui-components";

// Three stages of a pipeline, each a little later than the last.
const BARS = [0, 1, 2]
  .map((row) => `<rect x="${2 + 4 * row}" y="${4 + 6 * row}" width="12" height="4" rx="1"/>`)
  .join("");

function icon(name: string, paint: string): LabIcon {
  const svgstr = `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24"><g ${paint}>${BARS}</g></svg>`;
  return new LabIcon({ name, svgstr });
}

export const logo = icon("dlnb:logo", 'class="jp-icon3 jp-icon-selectable" fill="#616161"');
export const colouredLogo = icon("dlnb:coloured-logo", 'fill="#3d94cc"');
