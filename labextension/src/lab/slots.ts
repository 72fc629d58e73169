// Our outputs in a notebook's model. `Slot` in dlnb/ui/slot.py writes their metadata.

import { type ICodeCellModel, isCodeCellModel } from "@jupyterlab/cells";
import type { INotebookModel } from "@jupyterlab/notebook";
import type { Content } from "./server";
import { disconnect } from "./stop";

const VERSION = 1;

export interface About {
  version: number;
  id: string;
  revision: number;
  live: boolean;
  /** The message that ran the cell. It is absent where the server doesn't know the output. */
  request?: string;
}

export interface Slot {
  cell: ICodeCellModel;
  index: number;
  about: About;
}

export function aboutOf(metadata: { readonly [key: string]: unknown }): About | null {
  const about = metadata.dlnb as About | undefined;
  return about?.version === VERSION ? about : null;
}

export function codeCells(notebook: INotebookModel): ICodeCellModel[] {
  return [...notebook.cells].filter(isCodeCellModel);
}

export function slotsOf(cell: ICodeCellModel): Slot[] {
  return Array.from({ length: cell.outputs.length }, (_, index) => index).flatMap((index) => {
    const about = aboutOf(cell.outputs.get(index).metadata);
    return about ? [{ cell, index, about }] : [];
  });
}

/** Unless the slot has this revision already, or a later one. */
export function update({ cell, index, about }: Slot, { data, metadata }: Content): void {
  if ((aboutOf(metadata)?.revision ?? 0) <= about.revision) return;
  cell.outputs.set(index, { output_type: "display_data", data, metadata });
}

/** For a live view whose kernel has gone. Its widget goes, and its static output says what has happened. */
export function retire({ cell, index, about }: Slot): void {
  const { data } = cell.outputs.get(index).toJSON() as unknown as Content;
  const left: Content["data"] = { "text/plain": "" };
  if (typeof data["text/html"] === "string") {
    const { body } = new DOMParser().parseFromString(data["text/html"], "text/html");
    for (const part of body.querySelectorAll(".dlnb-copy [class^='dlnb-copy-']")) {
      part.className = part.className.replace("dlnb-copy-", "dlnb-");
    }
    disconnect(body);
    const text = String(data["text/plain"]).replace(/^(\S+) running:/, "$1 disconnected:");
    Object.assign(left, data, { "text/html": body.innerHTML, "text/plain": text });
  }
  const metadata = { dlnb: { ...about, live: false } };
  cell.outputs.set(index, { output_type: "display_data", data: left, metadata });
}
