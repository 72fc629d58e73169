// The adapter between anywidget and the view.

import "uplot/dist/uPlot.min.css";
import "./widget.css";
import { type Frame, State } from "./frame";
import { LiveView } from "./view";

// Without frames for this long, the kernel may have gone. The view then gives way to its static copy, which says
// when it was true and how to go on. That needs no Lab extension.
const SILENCE = 10_000; // Milliseconds.

interface Model {
  get(name: "cover"): string;
  on(event: "msg:custom", listener: (frame: Frame) => void): void;
}

/** The state belongs to the widget, since Jupyter draws it anew after each clear_output. */
export default function widget() {
  const state = new State();
  const views = new Set<(frame: Frame | null) => void>();
  let silence: ReturnType<typeof setTimeout> | undefined;

  function notify(frame: Frame | null): void {
    clearTimeout(silence);
    silence = frame ? setTimeout(() => notify(null), SILENCE) : undefined;
    for (const show of views) show(frame);
  }

  function initialize({ model }: { model: Model }): void {
    model.on("msg:custom", (frame) => {
      state.apply(frame);
      notify(frame);
    });
  }

  function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
    let view: LiveView | null = null;
    function show(frame: Frame | null): void {
      if (!frame || !state.parts) {
        view?.destroy();
        view = null;
      } else if (view) {
        view.show(frame);
      } else {
        view = new LiveView(el, state, model.get("cover"));
        view.show(state.parts);
      }
    }
    views.add(show);
    if (silence !== undefined) show(state.parts);
    return () => {
      views.delete(show);
      show(null);
    };
  }

  return { initialize, render };
}
