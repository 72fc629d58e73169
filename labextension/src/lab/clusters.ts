// The dialogs that list the EC2 clusters and terminate them.

import { Dialog, Notification, showDialog } from "@jupyterlab/apputils";
import { Widget } from "@lumino/widgets";
import { element } from "../dom";
import { type Billing, dollars, workers } from "./billing";
import { type Cluster, type Server, wordsOf } from "./server";

export class ClusterDialogs {
  private readonly ending = new Set<string>();

  constructor(
    private readonly server: Server,
    private readonly billing: Billing,
  ) {}

  async list(): Promise<void> {
    if (!this.billing.clusters.length) await this.billing.refresh(0);
    const { clusters, fault } = this.billing;
    const body = new Widget({ node: element("dlnb-clusters") });
    if (fault) element("dlnb-doubt", body.node, `The server did not answer. ${fault}`);
    else if (!clusters.length)
      element("", body.node, "None is up in the regions that you have used from here.");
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
    const count = chosen.reduce((sum, cluster) => sum + cluster.workers, 0);
    const names = chosen.map((cluster) => `"${cluster.name}"`).join(", ");
    const words =
      `This ends ${names}. Jobs are cancelled, and their results fetched first. ` +
      "Other running work and the workers' files will be lost.";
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
    const facts = [
      `${cluster.workers} × ${cluster.type} in ${cluster.region}`,
      cluster.hourly == null ? "price unknown" : `${dollars(cluster.hourly)} an hour`,
      cluster.deadline ? `ends by ${new Date(1000 * cluster.deadline).toLocaleString([], when)}` : "",
    ];
    element("dlnb-note", text, facts.filter(Boolean).join(" · "));
    if (cluster.doubt) element("dlnb-doubt", text, `AWS has not confirmed this. ${cluster.doubt}`);
    return box;
  }

  private async terminate(cluster: Cluster, fetch: boolean): Promise<void> {
    this.ending.add(cluster.id);
    const notice = Notification.emit(`Terminating ${cluster.name}…`, "in-progress", { autoClose: false });
    const { error, unfetched } = await this.server.terminate(cluster.id, fetch).catch((cause) => ({
      error: `No answer came, so ${cluster.name} may still be billing. ${wordsOf(cause)}`,
      unfetched: false,
    }));
    this.ending.delete(cluster.id);
    await this.billing.refresh(0);
    Notification.dismiss(notice);
    const title = `${cluster.name} is not terminated`;
    if (!error) {
      Notification.success(`${cluster.name} is terminated.`, { autoClose: 5000 });
    } else if (!unfetched) {
      await showDialog({ title, body: paragraph(error), buttons: [Dialog.okButton()] });
    } else if (await confirm(title, error, "Terminate, and lose the results")) {
      await this.terminate(cluster, false);
    }
  }
}

function paragraph(text: string): Widget {
  return new Widget({ node: element("dlnb-paragraph", undefined, text) });
}

async function confirm(title: string, text: string, label: string): Promise<boolean> {
  const buttons = [Dialog.cancelButton({ label: "Keep" }), Dialog.warnButton({ label })];
  return (await showDialog({ title, body: paragraph(text), buttons, defaultButton: 0 })).button.accept;
}
