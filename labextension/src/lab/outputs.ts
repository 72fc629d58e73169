// Keeps the live views true where Jupyter loses track of them: after a reload of the page, and when the kernel goes.

import { isCodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { KernelMessage } from "@jupyterlab/services";
import { retire } from "./stop";

const GONE = ["restarting", "autorestarting", "terminating", "dead"];

export function followOutputs(panel: NotebookPanel): void {
  const known = new Set<string>(); // Jupyter itself updates the outputs that this page saw begin.
  panel.sessionContext.iopubMessage.connect((_, message) => {
    const type = message.header.msg_type;
    if (type !== "display_data" && type !== "update_display_data") return;
    const { data, metadata } = (message as KernelMessage.IDisplayDataMsg).content;
    const slot = slotOf(metadata);
    if (!slot || known.has(slot)) return;
    if (type === "display_data") return void known.add(slot);
    for (const { model } of panel.content.widgets) {
      if (!isCodeCellModel(model)) continue;
      const { outputs } = model;
      for (let i = 0; i < outputs.length; i++) {
        if (slotOf(outputs.get(i).metadata) !== slot) continue;
        outputs.set(i, { output_type: "display_data", data, metadata });
      }
    }
  });
  panel.sessionContext.statusChanged.connect((_, status) => {
    if (!GONE.includes(status)) return;
    for (const cell of panel.content.widgets) retire(cell.node.querySelectorAll(".dlnb-stop"));
  });
}

/** As `Slot` in dlnb/ui/surfaces.py names it. */
function slotOf(metadata: { readonly [key: string]: unknown }): string | undefined {
  const slot = metadata.dlnb_slot;
  return typeof slot === "string" ? slot : undefined;
}
