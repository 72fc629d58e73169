// Puts a view into a cell that lacks it, since the page was reloaded before the notebook was saved.

import type { ICodeCellModel } from "@jupyterlab/cells";
import type { INotebookModel } from "@jupyterlab/notebook";
import { element } from "../dom";
import type { Post } from "./server";
import { aboutOf, codeCells, slotsOf } from "./slots";

const EDITED = "This output is from a version of the cell that was not saved:";

/** `saved` is when the file was written. If `shared`, the cell may be another notebook's or a console's. */
export function restore(notebook: INotebookModel, post: Post, saved: number, shared: boolean): void {
  const { origin, data, metadata } = post;
  // The file is newer than this output and lacks it, so the user has cleared it.
  if (!aboutOf(metadata)?.live && post.written < saved) return;
  const cell =
    codeCells(notebook).find(({ id }) => id === origin.cell) ?? (!shared && lost(notebook, post, saved));
  if (!cell) return;
  if (!slotsOf(cell).some(({ about }) => about.request === origin.request)) {
    // What the cell shows is from an earlier run of it.
    cell.outputs.clear();
    cell.trusted = true;
    cell.executionCount = origin.number;
    if (cell.sharedModel.getSource().trim() !== origin.code.trim()) sayEdited(cell, origin.code);
  }
  cell.outputs.add({ output_type: "display_data", data, metadata });
}

/** The cell has another id, as in a file of an old format, or it was never saved. */
function lost(notebook: INotebookModel, { origin, data }: Post, saved: number): ICodeCellModel | undefined {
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

/** The saved code may be the only copy of that version, so it stays. */
function sayEdited(cell: ICodeCellModel, code: string): void {
  const note = element("dlnb-edited mathjax_ignore", undefined, EDITED);
  note.appendChild(document.createElement("pre")).textContent = code;
  const data = { "text/plain": `${EDITED}\n${code}`, "text/html": note.outerHTML };
  cell.outputs.add({ output_type: "display_data", data, metadata: {} });
}
