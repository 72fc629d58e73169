// The side panel's list of runs. A row stays the same element, so that its button keeps the focus.

import { button, element } from "../dom";
import type { Run } from "./server";

export const BUSY = "A cell is running. Jupyter's interrupt button stops it.";
export const IDLE = "Nothing is running in this kernel.";

class Row {
  readonly root = element("dlnb-run");
  private readonly title: HTMLElement;
  private readonly bar = document.createElement("progress");
  private readonly words: HTMLElement;

  constructor(run: Run) {
    const top = element("dlnb-run-top", this.root);
    this.title = element("dlnb-title", top);
    if (run.stop) {
      const stop = button("dlnb-stop", top, "Stop");
      stop.dataset.run = run.id;
      stop.title = run.stop === "ask" ? "Stop this run, and no cell" : "Interrupt the cell";
    }
    this.bar.ariaLabel = `Progress of ${run.title}`;
    this.root.append(this.bar);
    this.words = element("dlnb-note", this.root);
  }

  show(run: Run): void {
    const where = run.cell ? ` [${run.cell}]` : "";
    const state = run.ended || (run.stop === "ask" ? "in the background" : "");
    this.title.textContent = `${run.title}${where}${state && `, ${state}`}`;
    if (run.ended) this.root.querySelector(".dlnb-stop")?.remove();
    this.bar.hidden = !run.total || Boolean(run.ended);
    this.bar.value = run.total ? run.done / run.total : 0;
    const count = run.total ? `${run.done.toLocaleString("en")} of ${run.total.toLocaleString("en")}` : "";
    this.words.textContent = [count, run.words].filter(Boolean).join(", ");
  }
}

export class RunList {
  private readonly root: HTMLElement;
  private readonly note: HTMLElement;
  private readonly rows = new Map<string, Row>();

  constructor(parent: HTMLElement) {
    this.root = element("dlnb-runs", parent);
    this.note = element("dlnb-note", this.root);
  }

  /** `busy` is whether the kernel runs a cell, or undefined if that is not known. */
  show(runs: Run[], busy?: boolean): void {
    for (const [id, row] of this.rows) {
      if (runs.some((run) => run.id === id)) continue;
      row.root.remove();
      this.rows.delete(id);
    }
    for (const run of runs) {
      const row = this.rows.get(run.id) ?? new Row(run);
      if (!this.rows.has(run.id)) this.root.append(row.root);
      this.rows.set(run.id, row);
      row.show(run);
    }
    // A run that an interrupt stops belongs to the busy cell, whose note would then repeat it.
    const cell = busy && !runs.some((run) => run.stop === "interrupt");
    const idle = busy === false && runs.every((run) => run.ended);
    this.note.textContent = cell ? BUSY : idle ? IDLE : "";
  }
}
