// The dialogs that list the EC2 clusters and terminate them.

import { Dialog, Notification, showDialog } from "@jupyterlab/apputils";
import { Widget } from "@lumino/widgets";
import { element } from "../dom";
import { type Billing, dollars, workers } from "./billing";
import { type Cluster, messageOf, type Server } from "./server";

export class ClusterDialogs {
  private readonly ending = new Set<string>();

  constructor(
    private readonly server: Server,
    private readonly billing: Billing,
  ) {}

  async list(): Promise<void> {
    if (!this.billing.clusters.length) await this.billing.refresh(0);
    const { clusters, lastError } = this.billing;
    const body = new Widget({ node: element("dlnb-clusters") });
    if (lastError) element("dlnb-doubt", body.node, `The server did not answer. ${lastError}`);
    else if (!clusters.length)
      element("", body.node, "None is up or stopped in the regions that you have used from here.");
    const boxes = clusters.map((cluster) => this.row(cluster, body.node, clusters.length === 1));
    const terminate = Dialog.warnButton({ label: "Terminate…" });
    const buttons = [Dialog.cancelButton({ label: "Close" }), ...(clusters.length ? [terminate] : [])];
    const answer = await showDialog({ title: "EC2 workers", body, buttons, defaultButton: 0 });
    if (!answer.button.accept) return;
    const chosen = clusters.filter((_, index) => boxes[index]?.checked);
    if (!chosen.length) {
      Notification.info("Tick the clusters to terminate.", { autoClose: 5000 });
      return this.list();
    }
    const count = chosen.reduce((sum, cluster) => sum + cluster.workers + cluster.stopped, 0);
    const names = chosen.map((cluster) => `"${cluster.name}"`).join(", ");
    const words = [`This ends ${names}. Running work is cancelled, and all results are fetched first.`];
    if (chosen.some((cluster) => cluster.stopped && cluster.has_keys))
      words.push("A stopped worker is started for that, which takes a few minutes.");
    if (await confirm(`Terminate ${workers(count)}?`, words, "Terminate")) {
      await Promise.all(chosen.map((cluster) => this.terminate(cluster, true)));
    }
  }

  private row(cluster: Cluster, parent: HTMLElement, ticked: boolean): HTMLInputElement {
    const label = parent.appendChild(document.createElement("label"));
    const box = label.appendChild(document.createElement("input"));
    box.type = "checkbox";
    box.disabled = this.ending.has(cluster.id);
    box.checked = ticked && !box.disabled;
    const text = element("", label);
    element("dlnb-title", text, cluster.name + (box.disabled ? ", terminating" : ""));
    const when = { weekday: "short", hour: "2-digit", minute: "2-digit" } as const;
    const price = (amount: number | null, unit: string) =>
      amount == null ? "price unknown" : `${dollars(amount)} ${unit}`;
    const kind = `× ${cluster.type} in ${cluster.region}`;
    if (cluster.workers) {
      const end = cluster.deadline && `ends by ${new Date(1000 * cluster.deadline).toLocaleString([], when)}`;
      const facts = [`${cluster.workers} ${kind}`, price(cluster.hourly, "an hour"), end];
      element("dlnb-note", text, facts.filter(Boolean).join(" · "));
    }
    if (cluster.stopped) {
      const disks = `${cluster.stopped === 1 ? "its disk" : "their disks"}: ${price(cluster.monthly, "a month")}`;
      element("dlnb-note", text, `${cluster.stopped} ${kind} · stopped · ${disks}`);
    }
    if (!cluster.has_keys)
      element(
        "dlnb-note",
        text,
        "Its keys are not on this machine, so its results can't be fetched from here.",
      );
    else if (cluster.stopped)
      element("dlnb-note", text, "Terminate fetches the results first, and ends this cost.");
    if (cluster.doubt) element("dlnb-doubt", text, `AWS has not confirmed this. ${cluster.doubt}`);
    return box;
  }

  private async terminate(cluster: Cluster, fetch: boolean): Promise<void> {
    this.ending.add(cluster.id);
    const notice = Notification.emit(`Terminating ${cluster.name}…`, "in-progress", { autoClose: false });
    const { error, unfetched, said } = await this.server.terminate(cluster.id, fetch).catch((cause) => ({
      error: `No answer came, so ${cluster.name} may still be billing. ${messageOf(cause)}`,
      unfetched: false,
      said: [],
    }));
    this.ending.delete(cluster.id);
    await this.billing.refresh(0);
    Notification.dismiss(notice);
    const title = `${cluster.name} is not terminated`;
    const lines = [...said, ...error.split("\n")].filter(Boolean);
    if (!lines.length) {
      Notification.success(`${cluster.name} is terminated.`, { autoClose: 5000 });
    } else if (!error) {
      await tell(`${cluster.name} is terminated`, lines); // A notification would cut the paths short.
    } else if (!unfetched) {
      await tell(title, lines);
    } else if (await confirm(title, lines, "Terminate, and lose the results")) {
      await this.terminate(cluster, false);
    }
  }
}

function paragraphs(lines: string[]): Widget {
  return new Widget({ node: element("dlnb-paragraph", undefined, lines.join("\n\n")) });
}

async function tell(title: string, lines: string[]): Promise<void> {
  await showDialog({ title, body: paragraphs(lines), buttons: [Dialog.okButton()] });
}

async function confirm(title: string, lines: string[], label: string): Promise<boolean> {
  const buttons = [Dialog.cancelButton({ label: "Keep" }), Dialog.warnButton({ label })];
  return (await showDialog({ title, body: paragraphs(lines), buttons, defaultButton: 0 })).button.accept;
}
