// The routes of dlnb/app/server/routes.py. Jupyter's own client adds the base URL, the login and the XSRF token.

import { URLExt } from "@jupyterlab/coreutils";
import { type KernelMessage, ServerConnection } from "@jupyterlab/services";

export type Content = KernelMessage.IDisplayDataMsg["content"];

export interface Run {
  id: string;
  stop: "interrupt" | "ask" | "";
  cell: number | null;
  title: string;
  done: number;
  total: number | null;
  words: string;
  /** Its status, once it has ended. */
  ended: string;
}

export interface Usage {
  cpu: number;
  cores: number;
  memory: number;
  limit: number;
  gpus: { name: string; use: number | null; memory: number | null; limit: number | null }[];
  /** Why there is no GPU. */
  absence: string;
}

export type KernelState = { runs: Run[]; busy: boolean } & (Usage | { unavailable: string });

/** A view's latest output, which its kernel has left with the server. Times are the server's, in seconds. */
export interface Post {
  origin: { request: string; cell: string; code: string; number: number; began: number };
  written: number;
  data: Content["data"];
  metadata: Content["metadata"];
}

export interface Cluster {
  id: string;
  name: string;
  type: string;
  region: string;
  /** The number of running workers, and their price. */
  workers: number;
  hourly: number | null;
  /** The number of stopped workers, and the price of their disks. */
  stopped: number;
  monthly: number | null;
  deadline: number;
  /** Whether this machine has the cluster's SSH keys, which the server needs to fetch results. */
  has_keys: boolean;
  /** Why AWS has not confirmed these figures. Empty if it has. */
  doubt: string;
}

export interface Termination {
  /** Empty if the cluster is terminated. */
  error: string;
  /** Whether the error is that results could not be fetched. */
  unfetched: boolean;
  /** What else there is to tell, such as where the results went. */
  said: string[];
}

export interface Example {
  name: string;
  label: string;
}

export class Gone extends Error {}

export class Server {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  kernel(id: string): Promise<KernelState> {
    return this.request(`kernels/${id}`);
  }

  async outputs(kernel: string): Promise<Post[]> {
    return (await this.request<{ outputs: Post[] }>(`kernels/${kernel}/outputs`)).outputs;
  }

  stop(run: string): Promise<void> {
    return this.request(`runs/${encodeURIComponent(run)}/stop`, {});
  }

  /** The clusters, from an answer of AWS that is at most `age` seconds old. */
  async clusters(age: number): Promise<Cluster[]> {
    return (await this.request<{ clusters: Cluster[] }>(`clusters?age=${age}`)).clusters;
  }

  terminate(cluster: string, fetch: boolean): Promise<Termination> {
    return this.request(`clusters/${cluster}/terminate`, { fetch });
  }

  async examples(): Promise<Example[]> {
    return (await this.request<{ examples: Example[] }>("examples")).examples;
  }

  /** Returns the copy's path. */
  async copy(example: string, folder: string): Promise<string> {
    return (await this.request<{ path: string }>(`examples/${encodeURIComponent(example)}`, { folder })).path;
  }

  private async request<T>(route: string, body?: object): Promise<T> {
    const url = `${URLExt.join(this.settings.baseUrl, "dlnb")}/${route}`;
    const init = body ? { method: "POST", body: JSON.stringify(body) } : {};
    const response = await ServerConnection.makeRequest(url, init, this.settings);
    const answer = await response.json().catch(() => null);
    if (response.ok && answer) return answer;
    if (response.status === 410) throw new Gone(answer?.message);
    const unloaded = "The server has not loaded dlnb. Restart it.";
    throw new Error(answer?.message || (response.status === 404 ? unloaded : response.statusText));
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
