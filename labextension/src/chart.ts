// One chart. The browser handles hover, zoom and toggles, because a busy kernel can't answer clicks.

import uPlot from "uplot";
import { element, legendEntry } from "./dom";
import type { ChartSpec } from "./frame";
import { formatTime, TIME_STEPS, type TimeAxis, withPrefix } from "./time";

const GRID = { stroke: "rgba(128,128,128,0.2)", width: 1 };
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

/** A point, or with nulls a break in the line. */
export type Sample = [x: number, mean: number | null, low: number | null, high: number | null];

export class Chart {
  readonly root: HTMLElement;
  private readonly plot: uPlot;
  private readonly canvas: HTMLElement;
  private readonly readout: HTMLElement;
  private readonly observer = new ResizeObserver(() => this.plot.setSize(this.size()));
  // Front ends name their theme in an attribute. A chart that gets no more frames must follow it too.
  private readonly themes = new MutationObserver(() => this.plot.redraw(false, true));
  private zoomed = false;
  private resting = "";

  constructor(
    private readonly spec: ChartSpec,
    parent: HTMLElement,
    private readonly time: TimeAxis | null,
  ) {
    this.root = element(spec.wide ? "dlnb-chart dlnb-wide" : "dlnb-chart", parent);
    const caption = element("dlnb-caption", this.root);
    element("dlnb-title", caption, spec.title + (spec.log ? " (log scale)" : ""));
    this.readout = element("dlnb-readout", caption);
    this.canvas = element("dlnb-canvas", this.root);
    this.canvas.title = "Drag to zoom, double-click to see all";
    if (!time) element("dlnb-unit", this.root, spec.x);
    this.plot = new uPlot(this.options(), [[], ...spec.lines.flatMap(() => [[], [], []])], this.canvas);
    this.plot.over.addEventListener("dblclick", () => {
      this.zoomed = false;
      time?.setZoom(null);
    });
    if (spec.lines.length > 1) this.addToggles(caption);
    this.observer.observe(this.canvas);
    const attributeFilter = ["data-jp-theme-name", "data-vscode-theme-kind"];
    this.themes.observe(document.body, { attributeFilter });
  }

  draw(points: Map<string, Sample[]>): void {
    const tables = this.spec.lines.map(({ key }) => {
      const line = points.get(key) ?? [];
      return [0, 1, 2, 3].map((column) => line.map((point) => point[column])) as uPlot.AlignedData;
    });
    const data = uPlot.join(tables);
    this.plot.setData(data, !this.zoomed);
    if (this.zoomed) this.plot.redraw();
    if (this.time) this.root.dataset.range = this.time.range().join();
    this.root.dataset.points = String(data[0].length);
    this.root.dataset.last = String(data[0].at(-1) ?? 0);
  }

  /** What the caption says while the cursor is elsewhere. */
  say(text: string): void {
    this.resting = text;
    this.read(this.plot);
  }

  destroy(): void {
    this.observer.disconnect();
    this.themes.disconnect();
    this.plot.destroy();
    this.root.remove();
  }

  private size(): { width: number; height: number } {
    return { width: this.canvas.clientWidth || 300, height: this.time ? 96 : this.spec.wide ? 190 : 110 };
  }

  private format(value: number): string {
    if (this.spec.percent) return `${+(100 * value).toPrecision(4)}%`;
    if (this.spec.unit) return withPrefix(value, this.spec.unit);
    const rounded = +value.toPrecision(4);
    const extreme = rounded !== 0 && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e6);
    return extreme ? rounded.toExponential() : String(rounded);
  }

  private options(): uPlot.Options {
    const { spec, time } = this;
    const axis = {
      stroke: () => getComputedStyle(this.readout).color,
      font: "11px system-ui, sans-serif",
      grid: GRID,
      ticks: { show: false },
    };
    // Each line is three series: its mean, and the edges of the band between its extremes.
    const edge = { width: 0, points: { show: false } };
    return {
      ...this.size(),
      padding: [8, 14, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        ...(time && {
          drag: { setScale: false },
          sync: { key: time.key, filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
        }),
      },
      scales: {
        x: {
          time: false,
          range: (_, low, high) => time?.range() ?? (this.zoomed ? [low, high] : [0, Math.max(high, 1)]),
        },
        y: time
          ? { range: (_, __, high) => [0, 1.08 * (spec.percent ? 1 : high || 1)] }
          : { distr: spec.log ? 3 : 1 },
      },
      axes: [
        {
          ...axis,
          size: 22,
          space: 70,
          values: (_, all) => all.map((x) => (time ? formatTime(x) : x % 1 ? "" : COMPACT.format(x))),
          ...(time && { incrs: TIME_STEPS, space: 85 }),
        },
        {
          ...axis,
          size: time ? 72 : 56,
          space: time || spec.wide ? 26 : 21,
          grid: { ...GRID, filter: (_, all) => this.labelled(all) },
          filter: (_, all) => this.labelled(all),
          values: (_, all) => all.map((y) => (y == null ? "" : this.format(y))),
        },
      ],
      series: [
        {},
        ...spec.lines.flatMap(({ colour, dots }): uPlot.Series[] => [
          {
            stroke: colour,
            width: 1.5,
            pxAlign: false,
            points: { show: (plot, i) => dots && count(plot.data[i]) < 60, size: 5, fill: colour },
          },
          edge,
          edge,
        ]),
      ],
      bands: spec.lines.map(({ colour }, i) => ({ series: [3 * i + 3, 3 * i + 2], fill: `${colour}38` })),
      hooks: {
        setCursor: [(plot) => this.read(plot)],
        setSelect: [(plot) => this.select(plot)],
        draw: [(plot) => time?.drawMarks(plot, axis.stroke(), !this.root.previousSibling)],
      },
    };
  }

  private select(plot: uPlot): void {
    const { left, width } = plot.select;
    if (!this.time) {
      this.zoomed ||= width > 0;
    } else if (width > 0) {
      plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
      this.time.setZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
    }
  }

  private labelled(ticks: number[]): (number | null)[] {
    const isDecade = (y: number) => Math.abs(Math.log10(y) - Math.round(Math.log10(y))) < 1e-9;
    return this.spec.log ? ticks.map((y) => (isDecade(y) ? y : null)) : ticks;
  }

  private read(plot: uPlot): void {
    const index = plot.cursor.idx;
    const x = index == null ? undefined : plot.data[0][index];
    if (index == null || x === undefined) {
      this.readout.textContent = this.resting;
      return;
    }
    const values = this.spec.lines.flatMap(({ name }, i) => {
      const y = plot.data[3 * i + 1]?.[index];
      return y == null ? [] : [`${this.spec.lines.length > 1 ? `${name} ` : ""}${this.format(y)}`];
    });
    const place = this.time ? formatTime(x) : `${this.spec.x} ${Math.round(x).toLocaleString("en")}`;
    this.readout.textContent = `${place}: ${values.join(", ")}`;
  }

  private addToggles(caption: HTMLElement): void {
    for (const [i, { colour, name }] of this.spec.lines.entries()) {
      const button = legendEntry(caption, colour, name);
      button.ariaPressed = "true";
      button.addEventListener("click", () => {
        const show = button.ariaPressed !== "true";
        button.ariaPressed = String(show);
        for (const offset of [1, 2, 3]) this.plot.setSeries(3 * i + offset, { show });
      });
    }
  }
}

function count(values: ArrayLike<number | null | undefined> | undefined): number {
  return Array.from(values ?? []).filter((value) => value != null).length;
}
