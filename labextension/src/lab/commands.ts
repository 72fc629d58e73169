// The palette's commands for the current notebook.

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Notification } from "@jupyterlab/apputils";
import type { INotebookTracker } from "@jupyterlab/notebook";
import { BUSY, IDLE } from "./runs";
import { messageOf, type Server } from "./server";
import type { Stopper } from "./stop";

const LOAD = "__import__('dlnb'); get_ipython().extension_manager.load_extension('dlnb')";

/** Returns the ids of the commands. */
export function addNotebookCommands(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  server: Server,
  stopper: Stopper,
): string[] {
  const kernel = () => notebooks.currentWidget?.sessionContext.session?.kernel;

  async function badges(state: "on" | "off"): Promise<string> {
    const code = `${LOAD}; get_ipython().run_line_magic('dperf', '${state}')`;
    const reply = await kernel()?.requestExecute({ code, silent: true, stop_on_error: false }).done;
    if (reply?.content.status === "error") {
      const fix = reply.content.ename === "ModuleNotFoundError" ? ". Install dlnb in its environment." : "";
      throw new Error(`The kernel says: ${reply.content.evalue}${fix}`);
    }
    return state === "on" ? "Each cell that you run now gets a badge." : "Cells get no more badges.";
  }

  async function stopRuns(): Promise<string> {
    const { runs, busy } = await server.kernel(kernel()?.id ?? "");
    const interrupted = runs.filter((run) => run.stop === "interrupt").slice(0, 1); // One interrupt reaches all.
    const chosen = [...runs.filter((run) => run.stop === "ask"), ...interrupted];
    await Promise.all(chosen.map((run) => stopper.stop(run.id)));
    return chosen.length ? "Stopping this notebook's runs." : busy ? BUSY : IDLE;
  }

  const commands: [string, string, () => Promise<string>][] = [
    ["dlnb:badges-on", "Turn Cell Badges On (%dperf on)", () => badges("on")],
    ["dlnb:badges-off", "Turn Cell Badges Off (%dperf off)", () => badges("off")],
    ["dlnb:stop-runs", "Stop This Notebook's Runs", stopRuns],
  ];
  for (const [id, label, action] of commands) {
    app.commands.addCommand(id, {
      label,
      isEnabled: () => Boolean(kernel()),
      execute: () =>
        action().then(
          (words) => Notification.info(words, { autoClose: 3000 }),
          (error) => Notification.error(messageOf(error), { autoClose: 8000 }),
        ),
    });
  }
  return commands.map(([id]) => id);
}
