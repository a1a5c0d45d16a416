// A tar archive as a Blob that refers to its files, so that none is read into memory.

const BLOCK = 512;
const encoder = new TextEncoder();

/** From `[path, file]` pairs. Paths and sizes go in pax records, which have no limits. */
export function tar(files) {
  const members = files.flatMap(([path, file]) => {
    const records = new Blob([record("path", path), record("size", file.size)]);
    return [header("x", records.size), ...padded(records), header("0", 0), ...padded(file)];
  });
  return new Blob([...members, new Uint8Array(2 * BLOCK)]);
}

const padded = (blob) => [blob, new Uint8Array((BLOCK - (blob.size % BLOCK)) % BLOCK)];

/** It starts with its own length, digits included. */
function record(key, value) {
  const text = ` ${key}=${value}\n`;
  const bare = encoder.encode(text).length;
  return `${bare + String(bare + String(bare).length).length}${text}`;
}

function header(type, size) {
  const block = new Uint8Array(BLOCK);
  const put = (offset, text) => block.set(encoder.encode(text), offset);
  put(0, "file");
  put(100, "0000644");
  put(124, size.toString(8).padStart(11, "0"));
  put(148, " ".repeat(8)); // The checksum counts its own field as spaces.
  put(156, type);
  put(257, "ustar\u000000");
  put(
    148,
    `${block
      .reduce((sum, byte) => sum + byte, 0)
      .toString(8)
      .padStart(6, "0")}\0`,
  );
  return block;
}
