// The messages that dlnb/ui/live/frames.py sends, and the state that they add up to.

export type Point = [x: number, mean: number, low: number, high: number];
export type Span = [row: number, action: string, chunk: number, start: number, end: number];

export interface ChartSpec {
  title: string;
  x: string;
  lines: { key: string; name: string; colour: string; dots: boolean }[];
  log: boolean;
  percent: boolean;
  wide: boolean;
  unit: string;
  /** Whether it lies on the shared time axis. */
  axis: boolean;
}

export type Mark = [time: number, label: string];

export interface GanttSpec {
  title: string;
  rows: string[];
  spans: Span[];
  colours: Record<string, string>;
}

/** A part that is absent has not changed. */
export interface Frame {
  number: number;
  snapshot: boolean;
  lines: Record<string, { start: number; points: Point[] }>;
  /** The Stop button's HTML. It is empty in the last frame. */
  stop?: string;
  top?: string;
  bottom?: string;
  detail?: string;
  charts?: ChartSpec[];
  end?: number | null;
  marks?: Mark[] | null;
  gantt?: GanttSpec | null;
}

/** The sum of all frames so far. */
export class State {
  readonly points = new Map<string, Point[]>();
  /** Null until the first snapshot. */
  parts: Frame | null = null;
  private last = 0;

  apply(frame: Frame): void {
    if (frame.snapshot || this.parts) this.parts = { ...this.parts, ...frame };
    // After a lost frame the curves stand still until the next snapshot, so they never show a false shape.
    if (!frame.snapshot && frame.number !== this.last + 1) return;
    this.last = frame.number;
    for (const [key, { start, points }] of Object.entries(frame.lines)) {
      this.points.set(key, (this.points.get(key) ?? []).slice(0, start).concat(points));
    }
  }
}
