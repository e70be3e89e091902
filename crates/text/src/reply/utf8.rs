//! Decodes UTF-8 that arrives in pieces.

#[derive(Default)]
pub(super) struct Utf8Decoder {
    partial_character: Vec<u8>,
}

impl Utf8Decoder {
    /// Returns the whole characters, and holds back an incomplete one at the end.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> String {
        self.partial_character.extend_from_slice(bytes);
        let tail = self.partial_character.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = !is_last && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let end = self.partial_character.len() - if may_complete { tail.len() } else { 0 };
        String::from_utf8_lossy(self.partial_character.drain(..end).as_slice()).into_owned()
    }

    pub fn is_inside_character(&self) -> bool {
        !self.partial_character.is_empty()
    }
}
