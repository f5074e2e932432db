// The folder of `pyweb.storage()`. Python works on a copy in memory, and IndexedDB keeps it between visits.
//
// A save writes only what this tab has changed, in one transaction. So it succeeds whole or changes nothing, and two
// tabs can work on different files. Of two that change the same file, the later one wins.

import { Database, resultOf } from "../pyweb-database.js";

const database = new Database(`pyweb-files ${new URL("..", import.meta.url)}`, (empty) =>
  empty.createObjectStore("files", { keyPath: "path" }),
);

/**
 * @typedef {object} Entry a file, link or folder, as it is stored
 * @property {string} path from the top of the folder, with a leading slash
 * @property {string} version new at each write
 * @property {number} mtime in milliseconds
 * @property {Blob} [blob] a file's contents
 * @property {string} [link] a symbolic link's target
 */

/** @returns {Promise<Entry[]>} sorted by path, so a folder comes before its contents. No blob is read yet. */
const storedEntries = () => database.transact("readonly", ({ files }) => resultOf(files.getAll()));

/** @returns {Promise<{count: number, size: number}>} of the stored files */
export async function savedFiles() {
  const files = (await storedEntries()).filter(({ blob }) => blob);
  return { count: files.length, size: files.reduce((sum, { blob }) => sum + blob.size, 0) };
}

export const clearSavedFiles = () => database.transact("readwrite", ({ files }) => resultOf(files.clear()));

export class SavedFolder {
  path = "/storage";
  /** Why the stored files could not be read, which `pyweb.storage()` raises. Other scripts run regardless. */
  problem = "";
  #fs;
  /** @type {Map<string, {version: string, stamp: string}>} each path as it was when last saved or loaded */
  #known = new Map();

  /** @param {object} fs Emscripten's file system */
  constructor(fs) {
    this.#fs = fs;
    fs.mkdirTree(this.path);
  }

  /**
   * Brings in what is stored. Calls of `load` and `save` must not overlap.
   * @param {boolean} [discard] whether changes that are not saved are undone; otherwise they are left alone
   */
  async load(discard = false) {
    try {
      const entries = new Map((await storedEntries()).map((entry) => [entry.path, entry]));
      const changed = discard ? this.#changes(this.#stamps()) : [];
      const all = new Set([...this.#known.keys(), ...entries.keys()]);
      const news = [...all].filter((path) => entries.get(path)?.version !== this.#known.get(path)?.version);
      const paths = [...new Set([...changed, ...news])].sort();
      const contents = await Promise.all(paths.map((path) => entries.get(path)?.blob?.arrayBuffer()));
      // Python may have run while the blobs were read, so what it has changed is found only now.
      const unsaved = new Set(discard ? [] : this.#changes(this.#stamps()));
      for (const path of paths.toReversed()) if (!unsaved.has(path)) this.#remove(path, entries.get(path));
      paths.forEach((path, index) => unsaved.has(path) || this.#restore(entries.get(path), contents[index]));
      this.problem = "";
    } catch (error) {
      this.problem = `the browser's storage cannot be read (${error.message}); allow this site to store data`;
    }
  }

  /**
   * @param {boolean} [skipOpen] whether files that are open for writing, and so may be half written, wait
   * @returns {Promise<boolean>} whether anything had changed
   */
  async save(skipOpen = false) {
    const stamps = this.#stamps();
    const open = skipOpen ? this.#fs.streams.filter((stream) => stream?.isWrite).map(({ path }) => path) : [];
    const paths = this.#changes(stamps).filter((path) => !open.includes(this.path + path));
    if (!paths.length) return false;
    for (const path of paths) if (stamps.has(path)) stamps.set(path, this.#backdate(path));
    const entries = new Map(paths.map((path) => [path, stamps.has(path) && this.#entry(path)]));
    await database.transact("readwrite", ({ files }) => {
      entries.forEach((entry, path) => (entry ? files.put(entry) : files.delete(path)));
    });
    for (const [path, entry] of entries) {
      if (entry) this.#known.set(path, { version: entry.version, stamp: stamps.get(path) });
      else this.#known.delete(path);
    }
    return true;
  }

  /** For each path in memory, a text that differs after any write or rename. */
  #stamps(folder = "", stamps = new Map()) {
    if (!folder) this.#fs.mkdirTree(this.path); // The script may have removed it.
    for (const name of this.#fs.readdir(this.path + folder).filter((name) => name !== "." && name !== "..")) {
      const path = `${folder}/${name}`;
      stamps.set(path, this.#stamp(path));
      if (stamps.get(path) === "folder") this.#stamps(path, stamps);
    }
    return stamps;
  }

  #stamp(path) {
    const { mode, ino, size, mtime } = this.#fs.lstat(this.path + path);
    return this.#fs.isDir(mode) ? "folder" : `${ino} ${size} ${mtime.getTime()}`;
  }

  /** Returns a file's stamp. One written in this very millisecond is backdated, or another write would not change it. */
  #backdate(path) {
    const [{ mode, mtime }, now] = [this.#fs.lstat(this.path + path), Date.now()];
    if (this.#fs.isFile(mode) && mtime.getTime() === now) this.#fs.utime(this.path + path, now, now - 1);
    return this.#stamp(path);
  }

  #changes(stamps) {
    const all = new Set([...stamps.keys(), ...this.#known.keys()]);
    return [...all].filter((path) => stamps.get(path) !== this.#known.get(path)?.stamp);
  }

  /** @returns {Entry} */
  #entry(path) {
    const [fs, place] = [this.#fs, this.path + path];
    const { mode, mtime } = fs.lstat(place);
    const entry = { path, version: crypto.randomUUID(), mtime: mtime.getTime() };
    if (fs.isLink(mode)) return { ...entry, link: fs.readlink(place) };
    return fs.isDir(mode) ? entry : { ...entry, blob: new Blob([fs.readFile(place)]) };
  }

  /** A folder that still holds something stays. So does a file that `entry` will overwrite: it may be open. */
  #remove(path, entry) {
    const [fs, place] = [this.#fs, this.path + path];
    this.#known.delete(path);
    const { exists, object } = fs.analyzePath(place, true);
    if (!exists || (entry?.blob && fs.isFile(object.mode))) return;
    if (!fs.isDir(object.mode)) fs.unlink(place);
    else if (fs.readdir(place).length === 2) fs.rmdir(place);
  }

  #restore(entry, content) {
    if (!entry) return;
    const [fs, place] = [this.#fs, this.path + entry.path];
    fs.mkdirTree(content || entry.link ? place.slice(0, place.lastIndexOf("/")) : place);
    if (entry.link) fs.symlink(entry.link, place);
    if (content) {
      fs.writeFile(place, new Uint8Array(content), { canOwn: true });
      fs.utime(place, entry.mtime, entry.mtime);
    }
    this.#known.set(entry.path, { version: entry.version, stamp: this.#stamp(entry.path) });
  }
}
