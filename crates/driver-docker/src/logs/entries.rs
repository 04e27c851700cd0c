//! Takes apart the output that Docker streams.

use bollard::container::LogOutput;
use bollard::query_parameters::LogsOptions;
use bytes::{Buf, Bytes, BytesMut};
use drover_driver::OutputStream;
use drover_model::Timestamp;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::client::{Client, Streamed};
use crate::record::ContainerRecord;
use crate::state::parse_time;

/// As in `2026-01-02T03:04:05.000000006+01:00`, and a space.
const STAMP_BYTES_MAX: usize = 36;

/// The stream and the bytes of a part of a container's output. `None` for a frame that was cut short.
pub(crate) fn split_output(part: LogOutput, tty: bool) -> Option<(OutputStream, Bytes)> {
    match part {
        LogOutput::StdOut { message } => Some((OutputStream::Stdout, message)),
        LogOutput::StdErr { message } => Some((OutputStream::Stderr, message)),
        // Besides a terminal's output, `bollard` gives this name to what is left when a stream ends inside a frame.
        LogOutput::Console { message } => tty.then_some((OutputStream::Stdout, message)),
        LogOutput::StdIn { .. } => None,
    }
}

/// A line of a container's log, or a part of a long one.
#[derive(Debug, PartialEq)]
pub(super) struct Entry {
    /// An index into [`super::bookmark::STREAMS`].
    pub stream: usize,
    pub at: Option<Timestamp>,
    pub text: Bytes,
}

impl Entry {
    fn new(stream: OutputStream, mut text: Bytes) -> Self {
        let stamp = leading_stamp(&text).unwrap_or_default();
        let at = str::from_utf8(stamp).ok().and_then(|stamp| parse_time(stamp.trim_end()));
        if at.is_some() {
            text.advance(stamp.len());
        }
        Self { stream: usize::from(stream == OutputStream::Stderr), at, text }
    }
}

/// The entries of a container's log.
pub(super) fn read<'a>(client: &'a Client, record: &ContainerRecord, options: LogsOptions) -> Streamed<'a, Entry> {
    entries(client.logs(&record.id, LogsOptions { timestamps: true, ..options }), record.tty)
}

fn entries(log: Streamed<'_, LogOutput>, tty: bool) -> Streamed<'_, Entry> {
    if !tty {
        let entry = |part| split_output(part, false).map(|(stream, text)| Entry::new(stream, text));
        return log.try_filter_map(move |part| std::future::ready(Ok(entry(part)))).boxed();
    }
    let entries = stream::try_unfold((log.fuse(), BytesMut::new()), |(mut log, mut unread)| async move {
        loop {
            if let Some(text) = split_terminal_entry(&mut unread, log.is_done()) {
                return Ok(Some((Entry::new(OutputStream::Stdout, text), (log, unread))));
            }
            if log.is_done() {
                return Ok(None);
            }
            if let Some(part) = log.try_next().await? {
                unread.extend_from_slice(part.as_ref());
            }
        }
    });
    entries.boxed()
}

/// The first word, with the space after it.
fn leading_stamp(text: &[u8]) -> Option<&[u8]> {
    text.iter().take(STAMP_BYTES_MAX).position(|&byte| byte == b' ').map(|space| &text[..=space])
}

/// A terminal's log has no frames. An entry ends with its line, or where the next part of that line repeats its stamp.
fn split_terminal_entry(unread: &mut BytesMut, has_ended: bool) -> Option<Bytes> {
    let Some(stamp) = leading_stamp(unread) else {
        return (unread.len() >= STAMP_BYTES_MAX).then(|| unread.split().freeze());
    };
    let is_end = |&end: &usize| unread[end - 1] == b'\n' || unread[end..].starts_with(stamp);
    let end = (stamp.len()..=unread.len()).find(is_end).or(has_ended.then_some(unread.len()))?;
    Some(unread.split_to(end).freeze())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "1970-01-01T00:00:00.000000001Z ";
    const SECOND: &str = "1970-01-01T01:00:00.000000002+01:00 ";

    async fn entries_of(parts: Vec<LogOutput>, tty: bool) -> Vec<Entry> {
        entries(stream::iter(parts).map(Ok).boxed(), tty).try_collect().await.unwrap()
    }

    #[tokio::test]
    async fn each_frame_is_an_entry_unless_it_was_cut_short() {
        let parts = vec![
            LogOutput::StdErr { message: format!("{FIRST}a\n").into() },
            LogOutput::StdOut { message: format!("{SECOND}b").into() },
            LogOutput::Console { message: SECOND.into() },
        ];
        let expected = [
            Entry { stream: 1, at: Some(Timestamp(1)), text: "a\n".into() },
            Entry { stream: 0, at: Some(Timestamp(2)), text: "b".into() },
        ];
        assert_eq!(entries_of(parts, false).await, expected);
    }

    #[tokio::test]
    async fn no_stamp_is_left_inside_a_terminals_long_line_wherever_the_stream_is_cut() {
        let log = format!("{FIRST}long {FIRST}line\r\n{SECOND}prompt");
        let parts = log.bytes().map(|byte| LogOutput::Console { message: vec![byte].into() }).collect();
        let texts: Vec<_> = entries_of(parts, true).await.into_iter().map(|entry| entry.text).collect();
        assert_eq!(texts, ["long ", "line\r\n", "prompt"]);
    }
}
