// Draws frames into an element. Knows nothing of Jupyter.

import { Chart } from "./chart";
import { element } from "./dom";
import type { ChartSpec, Frame, State } from "./frame";
import { drawGantt } from "./gantt";
import { TimeAxis } from "./time";

export class LiveView {
  private readonly root: HTMLElement;
  private readonly time = new TimeAxis(() => this.draw());
  private readonly stop: HTMLElement;
  private readonly top: HTMLElement;
  private readonly grid: HTMLElement;
  private readonly gantt: HTMLElement;
  private readonly bottom: HTMLElement;
  private readonly detail: HTMLElement;
  private charts = new Map<string, Chart>();
  private stopHtml = "";

  constructor(
    parent: HTMLElement,
    private readonly state: State,
    cover: string,
  ) {
    const root = element("dlnb-live", parent);
    this.root = root;
    element("", root).innerHTML = cover;
    this.stop = element("", root);
    this.top = element("dlnb-top", root);
    this.grid = element("dlnb-charts", root);
    this.gantt = element("dlnb-gantt", root);
    this.bottom = element("dlnb-bottom", root);
    this.detail = element("dlnb-detail", root);
  }

  show(frame: Frame): void {
    // The saved output has the same HTML, and dlnb/ui/drawing/markup.py has escaped its texts.
    if (frame.stop !== undefined && frame.stop !== this.stopHtml) {
      this.stopHtml = frame.stop; // The button stays the same element, and so keeps the focus.
      this.stop.innerHTML = frame.stop;
    }
    if (frame.top !== undefined) this.top.innerHTML = frame.top;
    if (frame.bottom !== undefined) this.bottom.innerHTML = frame.bottom;
    if (frame.detail !== undefined) this.detail.innerHTML = frame.detail;
    if (frame.gantt !== undefined && !this.gantt.matches(":hover")) drawGantt(this.gantt, frame.gantt);
    if (frame.charts) this.arrange(frame.charts);
    this.time.end = frame.end ?? this.time.end;
    this.time.marks = frame.marks ?? this.time.marks;
    this.draw();
  }

  private draw(): void {
    for (const chart of this.charts.values()) chart.draw(this.state.points);
  }

  destroy(): void {
    this.arrange([]);
    this.root.remove();
  }

  /** A chart whose spec is unchanged stays, and with it the user's zoom. */
  private arrange(specs: ChartSpec[]): void {
    const before = this.charts;
    this.charts = new Map();
    for (const [order, spec] of specs.entries()) {
      const key = JSON.stringify(spec);
      const chart = before.get(key) ?? new Chart(spec, this.grid, spec.axis ? this.time : null);
      // Move the chart only if necessary, since a move ends a drag.
      const next = this.grid.children[order] ?? null;
      if (next !== chart.root) this.grid.insertBefore(chart.root, next);
      this.charts.set(key, chart);
    }
    for (const [key, chart] of before) if (!this.charts.has(key)) chart.destroy();
  }
}
