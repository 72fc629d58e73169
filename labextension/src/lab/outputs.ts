// Keeps the views up to date where Jupyter loses track of them: after a page reload, and when the kernel ends.

import type { NotebookPanel } from "@jupyterlab/notebook";
import type { KernelMessage, Session } from "@jupyterlab/services";
import { restore } from "./restore";
import type { Content, Server } from "./server";
import { codeCells, disconnectSlot, type Slot, slotInfoOf, slotsOf, update } from "./slots";
import { disconnectViewsOf } from "./stop";

const GONE = ["restarting", "autorestarting", "terminating", "dead"];

export class Outputs {
  private readonly ranHere = new Set<unknown>(); // Ids of cells, whose outputs Jupyter itself looks after.
  private catchingUp = Promise.resolve();

  constructor(
    private readonly panel: NotebookPanel,
    private readonly server: Server,
    private readonly sessions: Session.IManager,
  ) {
    const context = panel.sessionContext;
    context.iopubMessage.connect((_, message) => this.onMessage(message));
    context.statusChanged.connect((_, status) => GONE.includes(status) && this.disconnectAll());
    context.connectionStatusChanged.connect((_, status) => status === "connected" && this.catchUp());
    context.kernelChanged.connect((_, { oldValue }) => {
      if (oldValue) this.disconnectAll();
      this.follow();
    });
    void Promise.all([panel.context.ready, context.ready]).then(() => this.follow());
  }

  private follow(): void {
    this.ranHere.clear();
    this.panel.sessionContext.session?.kernel?.anyMessage.connect(this.noteRun, this);
    this.catchUp();
  }

  private noteRun(_: unknown, { msg, direction }: { msg: KernelMessage.IMessage; direction: string }): void {
    if (direction === "send" && msg.header.msg_type === "execute_request")
      this.ranHere.add(msg.metadata.cellId);
  }

  private slots(): Slot[] {
    const notebook = this.panel.model;
    return notebook && !this.panel.isDisposed ? codeCells(notebook).flatMap(slotsOf) : [];
  }

  /** Returns whether the notebook has that output. */
  private update(content: Content): boolean {
    const found = this.slots().filter(({ about }) => about.id === slotInfoOf(content.metadata)?.id);
    for (const slot of found) update(slot, content);
    return found.length > 0;
  }

  private onMessage(message: KernelMessage.IMessage): void {
    const type = message.header.msg_type;
    if (type !== "display_data" && type !== "update_display_data") return;
    const { content } = message as KernelMessage.IDisplayDataMsg;
    const about = slotInfoOf(content.metadata);
    if (!about || this.update(content)) return;
    // An output that the notebook lacks, such as that of a cell that was still queued at the reload.
    const sender = (message.parent_header as KernelMessage.IHeader).session;
    const isFromThisPage = sender === this.panel.sessionContext.session?.kernel?.clientId;
    if (about.request && !isFromThisPage && (type === "display_data" || !about.live)) this.catchUp();
  }

  private disconnectAll(): void {
    for (const slot of this.slots()) if (slot.about.live) disconnectSlot(slot);
    // A view in an Output widget is not in the notebook's model.
    disconnectViewsOf(this.panel.node.querySelectorAll(".jupyter-widgets .dlnb-stop"));
  }

  private catchUp(): void {
    this.catchingUp = this.catchingUp
      .then(() => this.compare())
      .catch((error) => console.warn("dlnb:", error));
  }

  /** Compares the notebook with what its kernel has left with the server. */
  private async compare(): Promise<void> {
    const { context, sessionContext } = this.panel;
    if (this.panel.isDisposed || !context.isReady || !sessionContext.isReady) return;
    const kernel = sessionContext.session?.kernel;
    if (!kernel) return this.disconnectAll();
    // Only views that are live before the request can be marked as ended, since a later one is not in the answer.
    const unconfirmed = new Set(
      this.slots().flatMap(({ about }) => (about.live && about.request ? about.id : [])),
    );
    const posts = await this.server.outputs(kernel.id);
    if (this.panel.isDisposed || kernel !== sessionContext.session?.kernel) return;
    const saved = Date.parse(context.contentsModel?.last_modified ?? "") / 1000;
    const shared = [...this.sessions.running()].filter((each) => each.kernel?.id === kernel.id).length > 1;
    for (const post of posts) {
      unconfirmed.delete(slotInfoOf(post.metadata)?.id ?? "");
      if (!this.update(post) && !this.ranHere.has(post.origin.cell))
        restore(context.model, post, saved, shared);
    }
    for (const slot of this.slots())
      if (slot.about.live && unconfirmed.has(slot.about.id)) disconnectSlot(slot);
  }
}
