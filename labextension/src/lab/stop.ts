// Handles every Stop button on the page. dlnb/ui/drawing/markup.py writes the buttons of the live views.

import { Notification } from "@jupyterlab/apputils";
import { element } from "../dom";
import { Gone, messageOf, type Server } from "./server";

const PAUSE = 2000; // Milliseconds. A second interrupt abandons a step, which a double click must not do.

export class Stopper {
  private readonly asked = new Set<string>();
  private focused: string | null = null;
  // A view without widgets is replaced each second, and its button with it.
  private readonly replacements = new MutationObserver(() => this.refocus());

  constructor(private readonly server: Server) {
    // Act on the press, since the button may have been replaced before the release.
    document.addEventListener("pointerdown", (event) => event.button === 0 && this.press(event), true);
    document.addEventListener("click", (event) => event.detail === 0 && this.press(event), true);
    document.addEventListener("focusin", (event) => this.follow(buttonOf(event)));
  }

  async stop(run: string): Promise<void> {
    if (this.asked.has(run)) return;
    this.asked.add(run);
    try {
      await this.server.stop(run);
    } catch (error) {
      Notification.warning(messageOf(error), { autoClose: 10_000 });
      for (const button of buttonsOf(run)) button.textContent = "Stop";
      if (error instanceof Gone) disconnectViewsOf(buttonsOf(run));
    }
    setTimeout(() => this.asked.delete(run), PAUSE);
  }

  private press(event: Event): void {
    const run = buttonOf(event)?.dataset.run;
    if (!run) return;
    for (const button of buttonsOf(run)) button.textContent = "Stopping…";
    void this.stop(run);
  }

  private follow(button: HTMLElement | null): void {
    this.focused = button?.dataset.run ?? null;
    this.replacements.disconnect();
    const output = button?.closest(".jp-OutputArea");
    if (output) this.replacements.observe(output, { childList: true, subtree: true });
  }

  private refocus(): void {
    if (!this.focused || document.activeElement !== document.body) return;
    const button = buttonsOf(this.focused).find(
      (each) => each.closest(".jp-OutputArea") && each.offsetParent,
    );
    button?.focus({ preventScroll: true });
  }
}

/** Marks a view whose kernel is gone. It doesn't say "ended", since a job on a cluster outlives the kernel. */
export function disconnect(view: Element): void {
  const status = view.querySelector<HTMLElement>(".dlnb-status, .dlnb-copy-status");
  if (status) {
    status.textContent = "disconnected";
    status.style.borderColor = "#e69f00"; // As in dlnb/ui/drawing/board.py. A saved notebook may be seen without Jupyter.
  } else if (view.querySelector(".dlnb-hint")) {
    element("", view, "The kernel has gone since.");
  }
  view.querySelector(".dlnb-hint")?.parentElement?.remove();
}

export function disconnectViewsOf(buttons: Iterable<Element>): void {
  for (const button of buttons) {
    const view = button.closest(".dlnb-live, .dlnb-result, .dlnb-copy");
    if (view) disconnect(view);
  }
}

function buttonOf(event: Event): HTMLElement | null {
  return event.target instanceof Element ? event.target.closest<HTMLElement>(".dlnb-stop") : null;
}

function buttonsOf(run: string): HTMLElement[] {
  return [...document.querySelectorAll<HTMLElement>(`.dlnb-stop[data-run="${CSS.escape(run)}"]`)];
}
