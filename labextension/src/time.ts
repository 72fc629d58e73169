// The time axis that charts share: its end, its marks, the user's zoom and the cursor.

import type uPlot from "uplot";
import type { Mark } from "./frame";

const SECONDS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30];
export const TIME_STEPS = [
  ...SECONDS,
  ...[1, 2, 5, 10, 15, 30, 60, 120, 360, 720, 1440, 10080].map((m) => 60 * m),
];

export class TimeAxis {
  readonly key = `dlnb-${Math.random()}`;
  start = 0;
  end = 1;
  marks: Mark[] = [];
  zoom: [number, number] | null = null;

  constructor(private readonly redraw: () => void) {}

  range(): [number, number] {
    return this.zoom ?? [this.start, Math.max(this.end, this.start + 1)];
  }

  setZoom(zoom: [number, number] | null): void {
    this.zoom = zoom;
    this.redraw();
  }

  drawMarks(plot: uPlot, colour: string, labelled: boolean): void {
    const { ctx, bbox } = plot;
    const scale = window.devicePixelRatio;
    let free = 0;
    ctx.save();
    ctx.strokeStyle = ctx.fillStyle = colour;
    ctx.lineWidth = scale;
    ctx.setLineDash([2 * scale, 3 * scale]);
    ctx.font = `${10 * scale}px system-ui, sans-serif`;
    ctx.textAlign = "left";
    ctx.textBaseline = "top";
    for (const [time, label] of this.marks) {
      const x = plot.valToPos(time, "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      ctx.beginPath();
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
      if (labelled && x > free) {
        ctx.fillText(label, x + 3 * scale, bbox.top);
        free = x + ctx.measureText(label).width + 6 * scale;
      }
    }
    ctx.restore();
  }
}

export function formatTime(seconds: number): string {
  if (seconds < 0) return `−${formatTime(-seconds)}`;
  if (seconds < 60) return `${+seconds.toFixed(2)} s`;
  const [hours, minutes, rest] = [
    Math.floor(seconds / 3600),
    Math.floor(seconds / 60) % 60,
    +(seconds % 60).toFixed(1),
  ];
  return [hours && `${hours} h`, minutes && `${minutes} min`, rest && `${rest} s`].filter(Boolean).join(" ");
}

export function withPrefix(value: number, unit: string): string {
  const lowest = unit === "s" ? -2 : 0;
  const power = value ? Math.floor(Math.log10(Math.abs(value)) / 3) : 0;
  const chosen = Math.max(lowest, Math.min(unit === "s" ? 0 : 4, power));
  return `${+(value / 1000 ** chosen).toPrecision(3)} ${["µ", "m", "", "k", "M", "G", "T"][chosen + 2]}${unit}`;
}
