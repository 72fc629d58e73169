// Our outputs in a notebook's model. `Slot` in dlnb/ui/live/slot.py writes their metadata.

import { type ICodeCellModel, isCodeCellModel } from "@jupyterlab/cells";
import type { INotebookModel } from "@jupyterlab/notebook";
import type { Content } from "./server";
import { disconnect } from "./stop";

const VERSION = 1;

export interface SlotInfo {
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
  about: SlotInfo;
}

export function slotInfoOf(metadata: { readonly [key: string]: unknown }): SlotInfo | null {
  const about = metadata.dlnb as SlotInfo | undefined;
  return about?.version === VERSION ? about : null;
}

export function codeCells(notebook: INotebookModel): ICodeCellModel[] {
  return [...notebook.cells].filter(isCodeCellModel);
}

export function slotsOf(cell: ICodeCellModel): Slot[] {
  return Array.from({ length: cell.outputs.length }, (_, index) => index).flatMap((index) => {
    const about = slotInfoOf(cell.outputs.get(index).metadata);
    return about ? [{ cell, index, about }] : [];
  });
}

/** Replaces the slot's output, unless it already has this revision or a later one. */
export function update({ cell, index, about }: Slot, { data, metadata }: Content): void {
  if ((slotInfoOf(metadata)?.revision ?? 0) <= about.revision) return;
  cell.outputs.set(index, { output_type: "display_data", data, metadata });
}

/** Ends a live view whose kernel is gone: removes its widget, and marks its static copy as disconnected. */
export function disconnectSlot({ cell, index, about }: Slot): void {
  const { data } = cell.outputs.get(index).toJSON() as unknown as Content;
  const left: Content["data"] = { "text/plain": "" };
  if (typeof data["text/html"] === "string") {
    const { body } = new DOMParser().parseFromString(data["text/html"], "text/html");
    for (const part of body.querySelectorAll(".dlnb-copy [class^='dlnb-copy-']")) {
      part.className = part.className.replace("dlnb-copy-", "dlnb-");
    }
    const status = body.querySelector<HTMLElement>(".dlnb-status")?.dataset.status;
    disconnect(body);
    const plain = String(data["text/plain"]);
    const text = status ? plain.replace(status, "disconnected") : plain;
    Object.assign(left, data, { "text/html": body.innerHTML, "text/plain": text });
  }
  const metadata = { dlnb: { ...about, live: false } };
  cell.outputs.set(index, { output_type: "display_data", data: left, metadata });
}
