// Puts a view into a cell that lacks it, since the page was reloaded before the notebook was saved.

import type { ICodeCellModel } from "@jupyterlab/cells";
import type { INotebookModel } from "@jupyterlab/notebook";
import { element } from "../dom";
import type { Post } from "./server";
import { codeCells, slotInfoOf, slotsOf } from "./slots";

const EDITED = "This output is from a version of the cell that was not saved:";

/** `saved` is when the file was written. If `shared`, the cell may be another notebook's or a console's. */
export function restore(notebook: INotebookModel, post: Post, saved: number, shared: boolean): void {
  const { origin, data, metadata } = post;
  // The file is newer than this output and lacks it, so the user has cleared it.
  if (!slotInfoOf(metadata)?.live && post.written < saved) return;
  const cell =
    codeCells(notebook).find(({ id }) => id === origin.cell) ??
    (!shared && findOrAddCell(notebook, post, saved));
  if (!cell) return;
  if (!slotsOf(cell).some(({ about }) => about.request === origin.request)) {
    // What the cell shows is from an earlier run of it.
    cell.outputs.clear();
    cell.trusted = true;
    cell.executionCount = origin.number;
    if (cell.sharedModel.getSource().trim() !== origin.code.trim()) noteEdit(cell, origin.code);
  }
  cell.outputs.add({ output_type: "display_data", data, metadata });
}

/** Finds or adds the cell when no cell has its id: the file has an old format, or the cell was never saved. */
function findOrAddCell(
  notebook: INotebookModel,
  { origin, data }: Post,
  saved: number,
): ICodeCellModel | undefined {
  const same = codeCells(notebook).find(
    (cell) =>
      cell.sharedModel.getSource() === origin.code &&
      slotsOf(cell).every(({ about }) => about.request === origin.request || !about.live),
  );
  // A cell that ran before the save, and is not in the file, has been deleted.
  if (same || origin.began < saved || !data["text/html"]) return same;
  notebook.sharedModel.addCell({ cell_type: "code", id: origin.cell, source: origin.code });
  return codeCells(notebook).at(-1);
}

/** Shows the code that ran as an output. The cell's saved code stays, since it may be the only copy. */
function noteEdit(cell: ICodeCellModel, code: string): void {
  const note = element("dlnb-edited mathjax_ignore", undefined, EDITED);
  note.appendChild(document.createElement("pre")).textContent = code;
  const data = { "text/plain": `${EDITED}\n${code}`, "text/html": note.outerHTML };
  cell.outputs.add({ output_type: "display_data", data, metadata: {} });
}
