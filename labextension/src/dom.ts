export function element(className: string, parent?: Element, text = ""): HTMLDivElement {
  const div = document.createElement("div");
  div.className = className;
  div.textContent = text;
  parent?.append(div);
  return div;
}

export function button(className: string, parent: Element, text: string): HTMLButtonElement {
  const made = Object.assign(document.createElement("button"), {
    type: "button",
    className,
    textContent: text,
  });
  made.dataset.lmSuppressShortcuts = "true"; // Or the notebook takes Enter for itself.
  return parent.appendChild(made);
}

/** An entry of a legend: a patch of colour and a name. */
export function legendEntry(parent: Element, colour: string, name: string): HTMLButtonElement {
  const entry = button("dlnb-key", parent, name);
  entry.style.setProperty("--dlnb-colour", colour);
  return entry;
}
