// The side panel: what the current notebook's kernel uses, and its runs.

import type { INotebookTracker } from "@jupyterlab/notebook";
import { Poll } from "@lumino/polling";
import { Widget } from "@lumino/widgets";
import { element } from "../dom";
import { logo } from "./logo";
import { RunList } from "./runs";
import { messageOf, type Server } from "./server";
import type { Settings } from "./settings";
import { codeCells } from "./slots";
import { UsageCharts } from "./usage";

export class SidePanel extends Widget {
  private readonly notebook: HTMLElement;
  private readonly charts: UsageCharts;
  private readonly runs: RunList;
  private readonly poll = new Poll({
    auto: false,
    factory: () => this.sample(),
    standby: () => document.hidden,
  });
  private kernel: string | undefined;

  constructor(
    private readonly server: Server,
    private readonly notebooks: INotebookTracker,
    private readonly settings: Settings,
  ) {
    super();
    this.id = "dlnb-side";
    this.title.icon = logo;
    this.title.caption = "dlnb: the kernel's use and runs";
    this.node.tabIndex = -1;
    this.node.setAttribute("role", "region");
    this.node.ariaLabel = "dlnb";
    this.addClass("dlnb-side");
    element("dlnb-heading", this.node, "Kernel");
    this.notebook = element("dlnb-note", this.node);
    this.charts = new UsageCharts(this.node);
    element("dlnb-heading", this.node, "Runs");
    this.runs = new RunList(this.node);
    settings.watch(() => {
      this.poll.frequency = {
        interval: 1000 * settings.get("sampleSeconds"),
        backoff: false,
        max: Poll.NEVER,
      };
    });
    notebooks.currentChanged.connect(() => this.isVisible && this.poll.refresh());
  }

  protected onAfterShow(): void {
    void this.poll.start();
  }

  protected onAfterAttach(): void {
    if (this.isVisible) void this.poll.start();
  }

  protected onAfterHide(): void {
    void this.poll.stop();
  }

  protected onActivateRequest(): void {
    this.node.focus();
  }

  private async sample(): Promise<void> {
    if (!this.isVisible) return;
    const current = this.notebooks.currentWidget;
    const kernel = current?.sessionContext.session?.kernel?.id;
    this.notebook.textContent = current?.title.label ?? "";
    if (kernel !== this.kernel || !kernel) {
      this.kernel = kernel;
      this.charts.hide(kernel ? "" : current ? "This notebook has no kernel." : "Open a notebook.");
      this.runs.show([]);
    }
    if (!kernel) return;
    const state = await this.server
      .kernel(kernel)
      .catch((error) => ({ runs: [], busy: undefined, unavailable: messageOf(error) }));
    if (kernel !== this.kernel) return;
    // The server takes a kernel for idle once a subshell has answered a widget, so ask the notebook too.
    const waits =
      current?.model && codeCells(current.model).some((cell) => cell.executionState === "running");
    this.runs.show(state.runs, waits || state.busy);
    if ("unavailable" in state) this.charts.hide(state.unavailable);
    else
      this.charts.add(
        kernel,
        state,
        this.settings.get("historySeconds"),
        5 + 2 * this.settings.get("sampleSeconds"),
      );
  }
}
