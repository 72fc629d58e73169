// The side panel's charts: the last few minutes of one kernel. Other kernels' histories are kept too.

import { Chart, type Sample } from "../chart";
import { element } from "../dom";
import type { ChartSpec } from "../frame";
import { TimeAxis, withPrefix } from "../time";
import type { Usage } from "./server";

const COLOURS = ["#3d94cc", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#858585"]; // As in dlnb/ui/drawing/board.py.

interface Reading {
  title: string;
  unit: string;
  now: string;
  lines: { name: string; value: number | null; colour: number }[];
}

interface History {
  last: number;
  lines: Map<string, [time: number, value: number | null][]>;
}

function readings(usage: Usage): Reading[] {
  const bytes = (size: number) => withPrefix(size, "B");
  const { cpu, cores, memory, limit, gpus } = usage;
  const ofGpus = (title: string, unit: string, key: "use" | "memory", say: (sum: number) => string) => {
    const lines = gpus.map((gpu, colour) => ({ name: gpu.name, value: gpu[key], colour }));
    const known = lines.flatMap((line) => line.value ?? []);
    const now = known.length ? say(known.reduce((sum, value) => sum + value) / known.length) : "unavailable";
    return gpus.length ? [{ title, unit, now: known.length > 1 ? `mean ${now}` : now, lines }] : [];
  };
  const room = gpus[0]?.limit && gpus.every((gpu) => gpu.limit === gpus[0]?.limit) ? gpus[0].limit : 0;
  return [
    {
      title: "CPU",
      unit: "",
      now: `${cpu.toFixed(1)} of ${cores} ${cores === 1 ? "core" : "cores"}`,
      lines: [{ name: "CPU", value: cpu, colour: 0 }],
    },
    {
      title: "memory",
      unit: "B",
      now: `${bytes(memory)} of ${bytes(limit)}`,
      lines: [{ name: "memory", value: memory, colour: 2 }],
    },
    ...ofGpus("GPU use", "%", "use", (use) => `${Math.round(100 * use)}%`),
    ...ofGpus("GPU memory", "B", "memory", (size) => bytes(size) + (room ? ` of ${bytes(room)}` : "")),
  ];
}

function specOf({ title, unit, lines }: Reading): ChartSpec {
  const styles = lines.map(({ name, colour }) => ({
    key: `${title}/${name}`,
    name,
    colour: COLOURS[colour % COLOURS.length] ?? "grey",
    dots: false,
  }));
  return { title, x: "time", lines: styles, log: false, percent: unit === "%", wide: true, unit, axis: true };
}

export class UsageCharts {
  private readonly grid: HTMLElement;
  private readonly note: HTMLElement;
  private readonly time = new TimeAxis(() => this.draw());
  private readonly charts = new Map<string, Chart>();
  private readonly histories = new Map<string, History>(); // By kernel.
  private shown: History | undefined;

  constructor(parent: HTMLElement) {
    this.grid = element("dlnb-charts", parent);
    this.note = element("dlnb-note", parent);
    this.time.end = 0;
  }

  /** After a pause longer than `gap` the curves break, since a line across it would be made up. */
  add(kernel: string, usage: Usage, window: number, gap: number): void {
    const now = performance.now() / 1000;
    for (const [id, { last }] of this.histories) if (last < now - window - gap) this.histories.delete(id);
    const history: History = this.histories.get(kernel) ?? { last: now, lines: new Map() };
    this.histories.set(kernel, history);
    if (now - history.last > gap) {
      for (const samples of history.lines.values()) samples.push([(history.last + now) / 2, null]);
    }
    history.last = now;
    this.shown = history;
    this.time.start = -window;
    for (const reading of readings(usage)) {
      const chart = this.charts.get(reading.title) ?? new Chart(specOf(reading), this.grid, this.time);
      this.charts.set(reading.title, chart);
      chart.say(reading.now);
      for (const { name, value } of reading.lines) {
        const key = `${reading.title}/${name}`;
        const kept = (history.lines.get(key) ?? []).filter(([time]) => time > now - window - gap);
        history.lines.set(key, [...kept, [now, value]]);
      }
    }
    this.note.textContent = usage.absence && `No GPU, since ${usage.absence}.`;
    this.draw();
  }

  hide(why: string): void {
    for (const chart of this.charts.values()) chart.destroy();
    this.charts.clear();
    this.shown = undefined;
    this.note.textContent = why;
  }

  draw(): void {
    if (!this.shown) return;
    const { last, lines } = this.shown;
    const points = new Map<string, Sample[]>();
    for (const [key, samples] of lines) {
      points.set(
        key,
        samples.map(([time, value]) => [time - last, value, value, value]),
      );
    }
    for (const chart of this.charts.values()) chart.draw(points);
  }
}
