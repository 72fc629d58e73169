// The status bar's count of EC2 workers, and their cost.

import { Poll } from "@lumino/polling";
import { Widget } from "@lumino/widgets";
import { button } from "../dom";
import { type Cluster, messageOf, type Server } from "./server";
import type { Settings } from "./settings";

/** As format_dollars in dlnb/core/units.py. */
export function dollars(amount: number): string {
  const digits = amount >= 0.0005 && amount < 0.995 ? 3 : 2;
  return `$${amount.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export function workers(count: number): string {
  return `${count} EC2 ${count === 1 ? "worker" : "workers"}`;
}

function cost(prices: (number | null)[], unit: string): string {
  const sum = prices.reduce<number>((sum, price) => sum + (price ?? 0), 0);
  return sum ? `${prices.includes(null) ? "over " : ""}${dollars(sum)}/${unit}` : "price unknown";
}

function summary(clusters: Cluster[]): string {
  const running = clusters.reduce((sum, cluster) => sum + cluster.workers, 0);
  const stopped = clusters.reduce((sum, cluster) => sum + cluster.stopped, 0);
  const hourly = clusters.map((cluster) => cluster.hourly);
  const monthly = clusters.map((cluster) => cluster.monthly);
  const parts = running ? [workers(running), cost(hourly, "h")] : [];
  if (stopped) parts.push(`${running ? stopped : workers(stopped)} stopped`, cost(monthly, "month"));
  return parts.join(" · ");
}

export class Billing extends Widget {
  clusters: Cluster[] = [];
  /** Why the last request failed. `clusters` then keeps the answer before it. */
  lastError = "";
  private readonly button = button("dlnb-billing", this.node, "");
  private readonly poll: Poll;

  constructor(
    private readonly server: Server,
    private readonly settings: Settings,
    open: () => void,
  ) {
    super();
    this.id = "dlnb-billing";
    this.button.hidden = true;
    this.button.title = "List the workers, or terminate them";
    this.button.addEventListener("click", open);
    const frequency = { interval: 3000, backoff: false };
    this.poll = new Poll({ factory: () => this.refresh(), frequency, standby: () => document.hidden });
  }

  async refresh(age = this.settings.get("awsSeconds")): Promise<void> {
    try {
      [this.clusters, this.lastError] = [await this.server.clusters(age), ""];
    } catch (error) {
      this.lastError = messageOf(error);
    }
    const unconfirmed = this.lastError || this.clusters.some((cluster) => cluster.doubt);
    this.button.textContent = summary(this.clusters) + (unconfirmed ? " (unconfirmed)" : "");
    this.button.hidden = this.clusters.length === 0;
  }

  dispose(): void {
    this.poll.dispose();
    super.dispose();
  }
}
