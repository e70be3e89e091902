// Turns the files that the user attaches into images, and shows a message's images.

import { Problem } from "./api.js";
import { element, instantiate, page } from "./dom.js";

/** A larger file is sent as a smaller JPEG, since every request repeats all the images of its chat. */
const LARGEST_KEPT_BYTES = 1_500_000;
const LONGEST_SIDE = 2560;
const JPEG_QUALITY = 0.9;

/**
 * @param {ImageBitmap} bitmap
 * @returns {string}
 */
function shrink(bitmap) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = element("canvas", { width: Math.ceil(bitmap.width * scale), height: Math.ceil(bitmap.height * scale) });
  const context = canvas.getContext("2d");
  // The server also shows transparent pixels on white.
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
function readAsUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Problem(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/**
 * @param {File} file
 * @returns {Promise<string>} A `data:` URL of a kind that the server reads.
 */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => undefined);
  if (!bitmap) {
    // The server reads TIFF, which most browsers do not.
    if (file.type === "image/tiff") return readAsUrl(file);
    throw new Problem(`${file.name} is not an image that this browser can read. Save it as PNG or JPEG.`);
  }
  const isKnown = /^image\/(png|jpeg|webp|gif|bmp)$/.test(file.type);
  return isKnown && file.size <= LARGEST_KEPT_BYTES ? readAsUrl(file) : shrink(bitmap);
}

/**
 * @param {Element} list
 * @param {(string | undefined)[]} urls
 * @param {(index: number) => void} remove
 */
export function showImages(list, urls, remove) {
  const items = urls.map((url, index) => {
    const parts = instantiate(page.imageTemplate);
    if (url) parts.image.src = url;
    else parts.image.alt = "This image is no longer stored";
    parts.remove.addEventListener("click", () => remove(index));
    return parts.root;
  });
  list.replaceChildren(...items);
}
