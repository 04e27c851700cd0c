//! The texts being read, and spans within them.

use std::io::{self, Read};
use std::sync::OnceLock;

/// The largest file that is read.
pub const FILE_BYTES_MAX: usize = 8 << 20;

/// Reads a user's file, which must be UTF-8 and within the limit. No error quotes the file, which may be a secret.
pub fn read_text(file: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(FILE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > FILE_BYTES_MAX {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", FILE_BYTES_MAX >> 20)));
    }
    String::from_utf8(bytes).map_err(|error| {
        let reason = match &error.as_bytes()[..=error.utf8_error().valid_up_to()] {
            [0xfe | 0xff] => "it is UTF-16".to_owned(),
            start => format!("line {} is in another encoding", start.split(|&byte| byte == b'\n').count()),
        };
        io::Error::new(io::ErrorKind::InvalidData, format!("{reason}: save it as UTF-8"))
    })
}

/// One of the texts in a [`Sources`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(u32);

/// A range of bytes in one text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    pub file: FileId,
    pub start: usize,
    pub end: usize,
}

impl Span {
    /// From the start of this span to the end of `last`.
    pub fn to(self, last: Span) -> Span {
        Span { end: last.end, ..self }
    }
}

/// Every text that a span may point into.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    files: Vec<File>,
}

#[derive(Clone, Debug)]
struct File {
    name: String,
    text: String,
    line_starts: OnceLock<Vec<usize>>,
}

impl Sources {
    /// Adds a text, without its byte order mark and with `\n` for each `\r\n`.
    pub fn add(&mut self, name: impl Into<String>, text: impl AsRef<str>) -> FileId {
        let text = text.as_ref();
        let text = text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n");
        self.files.push(File { name: name.into(), text, line_starts: OnceLock::new() });
        FileId(self.files.len() as u32 - 1)
    }

    pub fn name(&self, file: FileId) -> &str {
        &self.file(file).name
    }

    pub fn text(&self, file: FileId) -> &str {
        &self.file(file).text
    }

    /// The text that `span` covers.
    pub fn snippet(&self, span: Span) -> &str {
        self.text(span.file).get(span.start..span.end).unwrap_or_default()
    }

    /// The line on which a span starts, from 1.
    pub fn line(&self, span: Span) -> usize {
        self.line_at(span.file, span.start).0
    }

    /// The number and the extent, without its newline, of the line that holds `offset`.
    pub(crate) fn line_at(&self, file: FileId, offset: usize) -> (usize, Span) {
        let File { text, line_starts, .. } = self.file(file);
        let starts = line_starts.get_or_init(|| {
            std::iter::once(0).chain(text.match_indices('\n').map(|(newline, _)| newline + 1)).collect()
        });
        let line = starts.partition_point(|&start| start <= offset);
        let end = starts.get(line).map_or(text.len(), |next| next - 1);
        (line, Span { file, start: starts[line - 1], end })
    }

    fn file(&self, file: FileId) -> &File {
        &self.files[file.0 as usize]
    }
}
