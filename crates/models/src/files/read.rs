//! Reads text and JSON files within size limits, and diagnoses files that are not what their name says.

use std::{fs::File, io::Read, path::Path};

use encoding_rs::{Encoding, UTF_8};
use serde_json::Value;
use tokenmill_core::{Error, Result, ensure, error};

use super::{
    infinity::{StringTracker, tag_infinities},
    safe_paths::check_file,
};

/// The largest text file that is read. The largest published tokenizers are about 35 MiB.
const MAX_TEXT_BYTES: u64 = 128 << 20;

/// The most values in a JSON text. Each takes about 80 bytes once it is parsed, and published files have half as many.
const MAX_JSON_VALUES: usize = 1 << 22;

/// Decodes UTF-8, or UTF-16 with a byte order mark, and drops the mark. Returns `None` if any of it is malformed.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    (!is_malformed).then(|| text.into_owned())
}

/// Drops a UTF-8 byte order mark and decodes nothing, so that a parser still sees any malformed bytes after it.
pub fn strip_utf8_bom(bytes: &[u8]) -> &[u8] {
    match Encoding::for_bom(bytes) {
        Some((encoding, bom_len)) if encoding == UTF_8 => &bytes[bom_len..],
        _ => bytes,
    }
}

/// Reads a text file of up to 128 MiB, as [`decode_text`] decodes it.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::io("read", path, &cause))?;
    ensure!(
        bytes.len() as u64 <= MAX_TEXT_BYTES,
        Io,
        "{} is over the limit of 128 MiB for a text file",
        path.display()
    );
    decode_text(&bytes).ok_or_else(|| error!(Io, "{} is not UTF-8 text; save it as UTF-8", path.display()))
}

/// As [`read_text`], for a model's file. Pipes and symlinks that leave the model's folder are refused.
pub fn read_member(path: &Path) -> Result<String> {
    check_file(path)?;
    read_text(path)
}

/// Reads a model's file that holds one JSON object.
pub fn read_json(path: &Path) -> Result<Value> {
    let text = read_member(path)?;
    parse_object(&tag_infinities(&text)).map_err(|problem| match recognize(text.as_bytes()) {
        Some(known) => error!(Model, "{} {known}", path.display()),
        None => error!(Model, "{} {problem}; repair it or download it again", path.display()),
    })
}

/// Parses one JSON object. An error completes the sentence "FILE ...".
pub fn parse_object(text: &str) -> Result<Value, String> {
    check_json_size(text.as_bytes())?;
    let value: Value = serde_json::from_str(text).map_err(|cause| format!("is not valid JSON ({cause})"))?;
    if value.is_object() { Ok(value) } else { Err("does not hold a JSON object".to_owned()) }
}

/// Refuses a JSON text that would take too much memory to parse. An error completes the sentence "FILE ...".
pub fn check_json_size(json: &[u8]) -> Result<(), String> {
    let fits = json_fits(json, MAX_JSON_VALUES);
    if fits { Ok(()) } else { Err(format!("is over the limit of {MAX_JSON_VALUES} JSON values")) }
}

/// Whether a JSON text has at most `limit` commas and opening brackets outside its strings.
pub fn json_fits(json: &[u8], limit: usize) -> bool {
    // Each value but the outermost follows one of these. Few texts have enough of them to need a closer look.
    let starts_value = |byte: &u8| matches!(byte, b',' | b'[' | b'{');
    let mut strings = StringTracker::default();
    let is_outside = |&&byte: &&u8| !strings.is_inside(byte);
    json.len() <= limit
        || json.iter().filter(|byte| starts_value(byte)).count() <= limit
        || json.iter().filter(is_outside).filter(|byte| starts_value(byte)).count() <= limit
}

/// Reads a JSON file that a model may lack, in which case the result is null.
pub fn read_optional_json(path: &Path) -> Result<Value> {
    if path.symlink_metadata().is_ok() { read_json(path) } else { Ok(Value::Null) }
}

/// Whether a value is anything but null, false, zero or empty, which is what Python takes for true.
pub fn is_truthy(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}

/// Diagnoses what people often have in place of a model file. The result completes the sentence "FILE ...".
pub fn recognize(bytes: &[u8]) -> Option<&'static str> {
    let start = strip_utf8_bom(bytes);
    let start = start[..start.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    let begins = |prefixes: &[&[u8]]| prefixes.iter().any(|prefix| start.starts_with(prefix));
    if bytes.is_empty() {
        Some("is empty; download it again")
    } else if begins(&[b"version https://git-lfs"]) {
        Some("is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")
    } else if begins(&[b"<!doctype", b"<html"]) {
        Some("is a web page, probably an error page saved by a download; download it again")
    } else if begins(&[b"pk\x03\x04"]) {
        Some("is a zip archive or a PyTorch checkpoint; use the model's safetensors or GGUF release")
    } else if begins(&[b"lmgg", b"fmgg", b"tjgg"]) {
        Some("is in the old GGML format; use the model's GGUF release")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_picks_the_encoding_and_is_dropped() {
        for bytes in [&b"a\xc3\xa9"[..], b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0", b"\xfe\xff\0a\0\xe9"] {
            assert_eq!(decode_text(bytes).as_deref(), Some("aé"), "{bytes:?}");
        }
        assert_eq!(decode_text(b"\xff\xfe").as_deref(), Some(""));
        assert_eq!(decode_text("\u{feff}\u{feff}\u{fffd}".as_bytes()).as_deref(), Some("\u{feff}\u{fffd}"));
    }

    #[test]
    fn malformed_text_is_refused() {
        let latin1 = b"caf\xe9";
        let cut_character = b"\xef\xbb\xbfa\xc3";
        let odd_length = b"\xff\xfea\0b";
        let lone_surrogate = b"\xfe\xff\xd8\0\0a";
        for bytes in [&latin1[..], cut_character, odd_length, lone_surrogate] {
            assert_eq!(decode_text(bytes), None, "{bytes:?}");
        }
    }

    #[test]
    fn stripping_a_utf8_mark_leaves_every_other_byte() {
        assert_eq!(strip_utf8_bom(b"\xef\xbb\xbfa\xff"), b"a\xff");
        for bytes in [&b""[..], b"\xef\xbb", b"\xff\xfe{}", b"a\xef\xbb\xbf"] {
            assert_eq!(strip_utf8_bom(bytes), bytes);
        }
    }
}
