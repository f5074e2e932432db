// Files that go with a question: the tray that gathers them in the composer, and the chips that show them.

import { bytes, checkUpload, number } from "../amounts.js";
import { make } from "../dom.js";
import { byId, icon, iconButton } from "./dom.js";
import { saveFile } from "./files.js";
import { reportAction } from "./notices.js";
import { features, info, onState } from "./session.js";
import { withThumbnail } from "./thumbnails.js";

/** @typedef {import("./format.js").Attachment} Attachment */

const [tray, button, picker] = ["tray", "attach", "attach-files"].map(byId);

/** @type {Attachment[]} The files in the composer. Each chat's draft has an array of its own. */
export let attached = [];
/** @type {Promise<unknown> | undefined} Settles when the files that were given are in their draft. */
export let reading;

/** @param {Attachment} attachment */
function chipParts({ name, type, blob }) {
  const { size } = blob;
  const amount = size < 1000 ? `${number(size)} B` : bytes(size);
  const picture = type.startsWith("image/") ? withThumbnail(icon("file"), blob) : icon("file");
  return [picture, make("bdi", { title: name }, name), make("span", { className: "hint" }, amount)];
}

/** @param {Attachment[]} attachments those of a question that was sent */
export function downloadChips(attachments) {
  const chip = (attachment) => {
    const onclick = () => saveFile(attachment.name, attachment.blob);
    return make("li", {}, make("button", { type: "button", className: "chip", onclick }, ...chipParts(attachment)));
  };
  return make("ul", { className: "chips", ariaLabel: "Attachments" }, ...attachments.map(chip));
}

/** @param {Attachment[]} attachments */
export function showAttached(attachments) {
  attached = attachments;
  const chip = (attachment, index) => {
    const remove = iconButton("close", `Remove ${attachment.name}`, () => {
      attachments.splice(index, 1);
      showAttached(attachments);
    });
    return make("li", { className: "chip" }, ...chipParts(attachment), remove);
  };
  tray.replaceChildren(...attachments.map(chip));
}

/** Copies a file's bytes, since a `File` becomes unreadable when the file on the disk is changed or moved. */
async function snapshot(file) {
  try {
    return { name: file.name, type: file.type, blob: new Blob([await file.arrayBuffer()]) };
  } catch {
    throw new Error(`Cannot read ${file.name}; if it is a folder, attach the files in it.`);
  }
}

/** @param {File[]} files all are attached, or none */
function attach(files) {
  const draft = attached;
  const job = (reading = Promise.resolve(reading).then(async () => {
    try {
      const other = features.images && files.find(({ type }) => type && !type.startsWith("image/"));
      if (other) throw new Error(`${other.name} is not an image; attach a PNG, JPEG, WebP, GIF or BMP file.`);
      checkUpload([...draft.map(({ blob }) => blob), ...files]);
      draft.push(...(await Promise.all(files.map(snapshot))));
      reportAction("");
      showAttached(attached);
    } catch (error) {
      reportAction(error.message);
    }
    if (reading === job) reading = undefined;
  }));
}

/** @param {FileList} files those given to a chat that takes none */
function refuse(files) {
  if (info && !features.script && [...files].some(({ type }) => type.startsWith("image/"))) {
    reportAction(`${info.name} reads only text; to ask about an image, use a model such as SmolVLM.`);
  }
}

const hasFiles = (transfer) => transfer.types.includes("Files");

onState(() => {
  button.hidden = !features.attachments;
  button.title = button.ariaLabel = features.images ? "Attach images" : "Attach files";
  // A phone converts its photos to one of these.
  picker.accept = features.images ? "image/png,image/jpeg,image/webp,image/gif,image/bmp" : "";
});
button.onclick = () => picker.click();
picker.onchange = () => {
  attach([...picker.files]);
  picker.value = "";
};
byId("box").onpaste = (event) => {
  // A word processor copies a picture of the text along with the text.
  const isText = event.clipboardData.types.includes("text/html") && event.clipboardData.getData("text/plain");
  if (!hasFiles(event.clipboardData) || isText) return;
  if (!features.attachments) return refuse(event.clipboardData.files);
  event.preventDefault();
  attach([...event.clipboardData.files]);
};
// Files are caught even where none can be attached, since the browser would leave the page to show them.
addEventListener("dragover", (event) => {
  if (!hasFiles(event.dataTransfer)) return;
  event.preventDefault();
  event.dataTransfer.dropEffect = features.attachments ? "copy" : "none";
  document.body.classList.toggle("dropping", features.attachments);
});
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (!hasFiles(event.dataTransfer)) return;
  event.preventDefault();
  if (features.attachments) attach([...event.dataTransfer.files]);
  else refuse(event.dataTransfer.files);
});
