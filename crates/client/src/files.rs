//! A task's log, or a file in an allocation's directory.

use std::io::{BufRead, Read};

use drover_wire::fs::Origin;

use crate::frames::{resuming, unframed};
use crate::request::Call;
use crate::{Download, Error, Result};

/// How far back from the end lines are first looked for, for each line.
const LINE_BYTES_GUESS: u64 = 256;

/// A log or a file on a node. In each method, `from_end` starts so many bytes before the end, and not at the start.
#[derive(Clone)]
pub struct RemoteFile(pub(crate) Call);

impl RemoteFile {
    /// Reads to the end or, with `follow`, for as long as the task runs.
    pub fn read(&self, from_end: Option<u64>, follow: bool) -> Result<impl BufRead + Send + use<>> {
        self.frames(from_end, follow).map(unframed)
    }

    /// Follows a log through a restart of an agent, and repeats nothing. Where some may have been lost, a line in
    /// square brackets says so.
    pub fn follow_resuming(&self, from_end: Option<u64>) -> Result<impl BufRead + Send + use<>> {
        let file = self.clone();
        resuming(from_end, move |from_end| file.frames(from_end, true))
    }

    /// The last `count` lines, as far as they are within `bytes_max` of the end.
    pub fn last_lines(&self, count: usize, bytes_max: u64) -> Result<Vec<u8>> {
        let mut reach = (count as u64).saturating_add(1).saturating_mul(LINE_BYTES_GUESS).min(bytes_max);
        loop {
            let mut bytes = Vec::new();
            // The file may grow while it is read.
            let mut source = self.read(Some(reach), false)?.take(bytes_max.saturating_mul(2));
            source.read_to_end(&mut bytes).map_err(Error::Interrupted)?;
            match start_of_last_lines(&bytes, count) {
                Some(start) => return Ok(bytes.split_off(start)),
                None if (bytes.len() as u64) < reach || reach == bytes_max => return Ok(bytes),
                None => reach = reach.saturating_mul(8).min(bytes_max),
            }
        }
    }

    fn frames(&self, from_end: Option<u64>, follow: bool) -> Result<Download> {
        let call = self.0.clone().optional_param("origin", from_end.map(|_| Origin::End));
        call.optional_param("offset", from_end).param("follow", follow).download()
    }
}

/// `None` unless `bytes` also holds the end of the line before those.
fn start_of_last_lines(bytes: &[u8], count: usize) -> Option<usize> {
    let Some(earlier) = count.checked_sub(1) else { return Some(bytes.len()) };
    let body = bytes.strip_suffix(b"\n").unwrap_or(bytes);
    body.iter().enumerate().rev().filter(|&(_, &byte)| byte == b'\n').nth(earlier).map(|(at, _)| at + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_are_found_with_or_without_a_final_newline() {
        let last = |text: &'static str, count| start_of_last_lines(text.as_bytes(), count).map(|start| &text[start..]);
        assert_eq!([last("a\nb\nc\n", 2), last("a\nb\nc", 1), last("a\n", 0)], [Some("b\nc\n"), Some("c"), Some("")]);
        assert_eq!(last("b\nc\n", 2), None);
    }
}
