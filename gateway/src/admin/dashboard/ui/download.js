// Saves an answer of the admin API as a file. A plain link would not carry the token.

import { LONG_TIMEOUT_MS, noAnswer, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { toast } from "./toast.js";

// The browser must have begun to save the file before its URL is given up.
const URL_LIFETIME_MS = 60_000;

/** @type {(operation: Operation, parameters: Query, fileName: string) => Promise<void>} */
export async function download(operation, parameters, fileName) {
  toast(`Preparing ${fileName}…`);
  try {
    const response = await send(operation, parameters, { timeoutMs: LONG_TIMEOUT_MS });
    // The whole file is read first, so that one which is cut short is never saved.
    const url = URL.createObjectURL(await response.blob().catch(() => Promise.reject(noAnswer())));
    h("a", { href: url, download: fileName }).click();
    setTimeout(() => URL.revokeObjectURL(url), URL_LIFETIME_MS);
    const silent = Number(response.headers.get("x-tacho-silent-replicas"));
    if (silent === 0) toast(`Downloaded ${fileName}.`);
    else
      toast(`${fileName} may lack the receipts of ${counted(silent, "silent replica")}.`, "warn");
  } catch (error) {
    toast(`${fileName} was not downloaded. ${/** @type {Error} */ (error).message}`, "bad");
  }
}
