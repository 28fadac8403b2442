//! Tells text from other bytes.

use heaptrace_profile::census::Kind;

/// The printable characters at the start of `bytes`.
fn text_prefix(bytes: &[u8]) -> &str {
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    valid.split(|c: char| c.is_control() && !c.is_ascii_whitespace()).next().unwrap_or_default()
}

/// A string of at least five bytes, or sixteen printable ones whatever follows them.
#[inline(always)]
pub(crate) fn starts_with_text(bytes: &[u8]) -> bool {
    let start = &bytes[..bytes.len().min(20)];
    let ascii = start.iter().take_while(|byte| matches!(byte, b' '..=b'~' | b'\t' | b'\n' | b'\r')).count();
    let length =
        if start.get(ascii).is_some_and(|byte| *byte >= 0xc2) { text_prefix(start).len() } else { ascii };
    length >= 16 || (length >= 5 && bytes.get(length).is_none_or(|next| *next == 0))
}

/// The first stretch of text near a block's start. Pointers can look like up to six letters.
#[cold]
pub(crate) fn excerpt(head: &[u8], content: Kind) -> Option<String> {
    let head = &head[..head.len().min(256)];
    let least = if content == Kind::Text { 5 } else { 7 };
    let text = (0..head.len()).map(|start| text_prefix(&head[start..])).find(|text| text.len() >= least)?;
    Some(text.chars().take(60).collect())
}
