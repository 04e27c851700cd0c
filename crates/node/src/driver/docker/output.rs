//! Takes apart the output that Docker streams.

use bytes::{Buf, Bytes, BytesMut};
use drover_model::Timestamp;
use drover_protocol::call::Output;

const HEADER_BYTES: usize = 8;
/// As in `2026-01-02T03:04:05.000000006+01:00`, and a space.
const STAMP_BYTES_MAX: usize = 36;

/// The next whole frame of a container without a terminal. What the daemon says of itself is left out.
pub(super) fn frame(unread: &mut BytesMut) -> Option<(Output, Bytes)> {
    loop {
        let [stream, _, _, _, length @ ..] = *unread.first_chunk::<HEADER_BYTES>()?;
        let length = u32::from_be_bytes(length) as usize;
        if unread.len() < HEADER_BYTES + length {
            return None;
        }
        unread.advance(HEADER_BYTES);
        match (stream, unread.split_to(length).freeze()) {
            (1, bytes) => return Some((Output::Stdout, bytes)),
            (2, bytes) => return Some((Output::Stderr, bytes)),
            _ => {}
        }
    }
}

/// A line of a container's log, or a part of a long one.
#[derive(Debug, PartialEq)]
pub(super) struct Entry {
    pub stream: Output,
    pub at: Option<Timestamp>,
    pub text: Bytes,
}

/// The next whole entry of a log that was asked for with timestamps. `is_all` says that no more is to come.
pub(super) fn entry(unread: &mut BytesMut, tty: bool, is_all: bool) -> Option<Entry> {
    let (stream, mut text) = if tty { (Output::Stdout, unframed(unread, is_all)?) } else { frame(unread)? };
    let stamp = stamp(&text).and_then(|stamp| Some((timestamp(str::from_utf8(stamp).ok()?.trim_end())?, stamp.len())));
    text.advance(stamp.map_or(0, |(_, length)| length));
    Some(Entry { stream, at: stamp.map(|(at, _)| at), text })
}

/// The first word, with the space after it.
fn stamp(text: &[u8]) -> Option<&[u8]> {
    text.iter().take(STAMP_BYTES_MAX).position(|&byte| byte == b' ').map(|space| &text[..=space])
}

/// A terminal's log has no frames. An entry ends with its line, or where the next part of that line repeats its stamp.
fn unframed(unread: &mut BytesMut, is_all: bool) -> Option<Bytes> {
    let Some(stamp) = stamp(unread) else {
        return (unread.len() >= STAMP_BYTES_MAX).then(|| unread.split().freeze());
    };
    let ends = |&end: &usize| unread[end - 1] == b'\n' || unread[end..].starts_with(stamp);
    let end = (stamp.len()..=unread.len()).find(ends).or(is_all.then_some(unread.len()))?;
    Some(unread.split_to(end).freeze())
}

/// `None` also for Docker's way of saying never, which is the year 1.
pub(super) fn timestamp(text: &str) -> Option<Timestamp> {
    text.parse::<jiff::Timestamp>().ok()?.as_nanosecond().try_into().ok().map(Timestamp)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "1970-01-01T00:00:00.000000001Z ";
    const SECOND: &str = "1970-01-01T01:00:00.000000002+01:00 ";

    /// The entries of a log that arrives a byte at a time.
    fn entries(log: &[u8], tty: bool) -> Vec<(Output, i64, Bytes)> {
        let (mut unread, mut all) = (BytesMut::new(), Vec::new());
        for (position, &byte) in log.iter().enumerate() {
            unread.extend([byte]);
            all.extend(std::iter::from_fn(|| entry(&mut unread, tty, position + 1 == log.len())));
        }
        all.into_iter().map(|Entry { stream, at, text }| (stream, at.unwrap().0, text)).collect()
    }

    #[test]
    fn frames_are_told_apart_wherever_the_stream_is_cut() {
        let log = format!("\x02\0\0\0\0\0\0\x21{FIRST}a\n\x03\0\0\0\0\0\0\x01!\x01\0\0\0\0\0\0\x25{SECOND}b");
        assert_eq!(
            entries(log.as_bytes(), false),
            [(Output::Stderr, 1, "a\n".into()), (Output::Stdout, 2, "b".into())]
        );
    }

    #[test]
    fn no_stamp_is_left_inside_a_terminals_long_line() {
        let texts = entries(format!("{FIRST}long {FIRST}line\r\n{SECOND}prompt").as_bytes(), true);
        assert_eq!(texts.into_iter().map(|(.., text)| text).collect::<Vec<_>>(), ["long ", "line\r\n", "prompt"]);
    }
}
