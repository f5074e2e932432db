// IndexedDB with promises, for the chat's conversations and a script's saved files.

/** @param {IDBRequest} request */
export const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

/** @typedef {Record<string, IDBObjectStore>} Stores */

/** An IndexedDB database, which is opened when it is first used. */
export class Database {
  #name;
  #createStores;
  /** @type {IDBDatabase | undefined} */
  #connection;
  /** @type {Set<IDBTransaction>} */
  #unfinished = new Set();

  /**
   * @param {string} name
   * @param {(empty: IDBDatabase) => void} createStores
   */
  constructor(name, createStores) {
    [this.#name, this.#createStores] = [name, createStores];
  }

  /**
   * Runs `work` in one transaction, which no other tab's can interleave with, and waits until it is on the disk.
   * If anything fails, nothing is changed. `work` gets the stores by name, and may await only `resultOf`.
   * @type {<T>(mode: IDBTransactionMode, work: (stores: Stores) => T | Promise<T>) => Promise<T>}
   */
  async transact(mode, work) {
    this.#connection ??= await this.#connect();
    const names = [...this.#connection.objectStoreNames];
    const transaction = this.#connection.transaction(names, mode, { durability: "strict" });
    const ended = new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
    this.#unfinished.add(transaction);
    ended.then(() => this.#unfinished.delete(transaction));
    let result;
    try {
      result = await work(Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)])));
    } catch (error) {
      if (!transaction.error) transaction.abort();
      throw transaction.error ?? error;
    }
    if ((await ended).type === "abort") throw transaction.error ?? new Error("the browser gave up writing");
    return result;
  }

  /** Aborts this thread's transactions, except those that are being committed. */
  abortUnfinished() {
    for (const transaction of this.#unfinished) {
      try {
        transaction.abort();
      } catch {
        // It is too late for that, which does no harm.
      }
    }
  }

  async #connect() {
    const request = indexedDB.open(this.#name, 1);
    request.onupgradeneeded = () => this.#createStores(request.result);
    const connection = await resultOf(request);
    connection.onclose = connection.onversionchange = () => {
      connection.close();
      this.#connection = undefined;
    };
    return connection;
  }
}
