// The plugin for JupyterLab and Notebook. It only puts the parts in lab/ in their places.

import "uplot/dist/uPlot.min.css";
import "./widget.css";
import "./lab/lab.css";
import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { ISettingRegistry } from "@jupyterlab/settingregistry";
import { IStatusBar } from "@jupyterlab/statusbar";
import { Billing } from "./lab/billing";
import { ClusterDialogs } from "./lab/clusters";
import { addNotebookCommands } from "./lab/commands";
import { addExamples } from "./lab/examples";
import { Outputs } from "./lab/outputs";
import { SidePanel } from "./lab/panel";
import { Server } from "./lab/server";
import { Settings } from "./lab/settings";
import { Stopper } from "./lab/stop";

const ID = "dlnb:plugin";

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker | null,
  registry: ISettingRegistry | null,
  palette: ICommandPalette | null,
  launcher: ILauncher | null,
  files: IDefaultFileBrowser | null,
  statusBar: IStatusBar | null,
  restorer: ILayoutRestorer | null,
): void {
  const server = new Server(app.serviceManager.serverSettings);
  const settings = new Settings();
  const stopper = new Stopper(server);
  const warn = (error: unknown) => console.warn("dlnb:", error);
  // Wait for the restore: Notebook's shortcuts fail on any settings that load before their own.
  app.restored
    .then(() => registry && settings.load(registry, ID))
    .catch(warn)
    .then(() => addExamples(app, server, settings, { palette, launcher, files }))
    .catch(warn);

  const billing = new Billing(server, settings, () => void dialogs.list());
  const dialogs = new ClusterDialogs(server, billing);
  if (statusBar) statusBar.registerStatusItem(ID, { item: billing, align: "right", rank: 1000 });
  else app.shell.add(billing, "top", { rank: 20_000 }); // Notebook 7 has no status bar.
  app.commands.addCommand("dlnb:workers", { label: "List EC2 Workers…", execute: () => dialogs.list() });
  const commands = ["dlnb:workers"];

  if (notebooks) {
    const follow = (notebook: NotebookPanel) => new Outputs(notebook, server, app.serviceManager.sessions);
    notebooks.forEach(follow);
    notebooks.widgetAdded.connect((_, added) => follow(added));
    const panel = new SidePanel(server, notebooks, settings);
    app.shell.add(panel, "right", { rank: 500 });
    restorer?.add(panel, panel.id);
    const execute = () => app.shell.activateById(panel.id);
    app.commands.addCommand("dlnb:panel", { label: "Show the Kernel's Use and Runs", execute });
    commands.push("dlnb:panel", ...addNotebookCommands(app, notebooks, server, stopper));
  }
  for (const command of commands) palette?.addItem({ command, category: "dlnb" });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: ID,
  description: "dlnb's side panel, Stop buttons, EC2 status and example notebooks.",
  autoStart: true,
  optional: [
    INotebookTracker,
    ISettingRegistry,
    ICommandPalette,
    ILauncher,
    IDefaultFileBrowser,
    IStatusBar,
    ILayoutRestorer,
  ],
  activate,
};

export default plugin;
