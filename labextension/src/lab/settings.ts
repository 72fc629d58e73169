// The user's settings. schema/plugin.json describes them.

import type { ISettingRegistry } from "@jupyterlab/settingregistry";
import schema from "../../schema/plugin.json";

type Described = typeof schema.properties;

export class Settings {
  private loaded: ISettingRegistry.ISettings | null = null;
  private readonly listeners: (() => void)[] = [];

  async load(registry: ISettingRegistry, plugin: string): Promise<void> {
    this.loaded = await registry.load(plugin);
    this.loaded.changed.connect(() => this.notify());
    this.notify();
  }

  get<Name extends keyof Described>(name: Name): Described[Name]["default"] {
    return (this.loaded?.composite[name] ?? schema.properties[name].default) as Described[Name]["default"];
  }

  /** Calls `listener` now, and after each change. */
  watch(listener: () => void): void {
    this.listeners.push(listener);
    listener();
  }

  private notify(): void {
    for (const listener of this.listeners) listener();
  }
}
