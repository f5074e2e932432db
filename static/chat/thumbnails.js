// Small pictures of attached images. They are drawn on a canvas, so the page keeps no image at its full size.

import { dataUrl, make } from "../dom.js";

/** The longer side in pixels, which is twice what is shown. */
const SIDE = 320;
/** As in pyweb/host/image_files.py. */
const MAX_PIXELS = 2 ** 26;

/** @type {WeakMap<Blob, Promise<ImageBitmap>>} */
const thumbnails = new WeakMap();

/** @param {Blob} blob */
async function shrink(blob) {
  const [image, src] = [new Image(), await dataUrl(blob)];
  await new Promise((onload, onerror) => Object.assign(image, { onload, onerror, src }));
  // Loading has read only the header.
  const { naturalWidth: width, naturalHeight: height } = image;
  if (width * height > MAX_PIXELS) throw new RangeError("too many pixels");
  const scale = Math.min(SIDE / Math.max(width, height), 1);
  const size = [width, height].map((side) => Math.ceil(side * scale));
  const canvas = new OffscreenCanvas(...size);
  Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" }).drawImage(image, 0, 0, ...size);
  return canvas.transferToImageBitmap();
}

/**
 * @param {Element} placeholder replaced once the picture is ready, and kept if the browser cannot show the image
 * @param {Blob} blob
 */
export function withThumbnail(placeholder, blob) {
  if (!thumbnails.has(blob)) thumbnails.set(blob, shrink(blob));
  const show = (bitmap) => {
    const canvas = make("canvas", { width: bitmap.width, height: bitmap.height });
    canvas.getContext("2d").drawImage(bitmap, 0, 0);
    placeholder.replaceWith(canvas);
  };
  thumbnails.get(blob).then(show, () => {});
  return placeholder;
}
