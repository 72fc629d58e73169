// The launcher's cards and the palette's commands that open a copy of an example notebook.

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { type ICommandPalette, showErrorMessage } from "@jupyterlab/apputils";
import type { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import type { ILauncher } from "@jupyterlab/launcher";
import { colouredLogo } from "./logo";
import { messageOf, type Server } from "./server";
import type { Settings } from "./settings";

const COMMAND = "dlnb:open-example";

interface Places {
  palette: ICommandPalette | null;
  launcher: ILauncher | null;
  files: IDefaultFileBrowser | null;
}

export async function addExamples(app: JupyterFrontEnd, server: Server, settings: Settings, places: Places) {
  const examples = await server.examples();
  const labelOf = (name: unknown) => examples.find((example) => example.name === name)?.label ?? "";
  app.commands.addCommand(COMMAND, {
    label: ({ name, isPalette }) => (isPalette ? `Open Example: ${labelOf(name)}` : labelOf(name)),
    caption: ({ name }) => `Open a copy of ${name}.ipynb`,
    icon: ({ isPalette }) => (isPalette ? undefined : colouredLogo),
    execute: async ({ name, cwd }) => {
      try {
        const path = await server.copy(String(name), String(cwd ?? places.files?.model.path ?? ""));
        return await app.commands.execute("docmanager:open", { path });
      } catch (error) {
        await showErrorMessage("The example could not be copied", messageOf(error));
      }
    },
  });
  for (const { name } of examples) {
    places.palette?.addItem({ command: COMMAND, category: "dlnb", args: { name, isPalette: true } });
  }
  let cards: ({ dispose(): void } | undefined)[] = [];
  settings.watch(() => {
    for (const card of cards) card?.dispose();
    cards = (settings.get("launcherCards") ? examples : []).map(({ name }, rank) =>
      places.launcher?.add({ command: COMMAND, category: "dlnb examples", args: { name }, rank }),
    );
  });
}
