//! The parts of [`crate::artifact`] in the form that the node still takes.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::Texts;
use crate::artifact;
pub use crate::artifact::{Archive, BadSource, Compression, Getter, Hash, Limits, Sum, unescape, without_credentials};

/// What people leave unescaped in a URL, and a request line cannot hold.
const UNSENDABLE: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`').add(b'^').add(b'{').add(b'}').add(b'|').add(b'\\');

/// The path and query are escaped.
#[derive(Clone, PartialEq)]
pub struct Url {
    pub scheme: String,
    /// `user:password`, unescaped.
    pub user: Option<String>,
    /// With its port, if it has one.
    pub host: String,
    pub path: String,
    pub query: String,
}

#[derive(Clone, PartialEq)]
pub enum Checksum {
    Sum(Sum),
    /// A list such as `sha256sum` prints.
    ListedAt(Url),
}

#[derive(Clone)]
pub struct Source {
    pub getter: Getter,
    pub url: Url,
    /// The part of an archive or repository that is wanted; empty for all.
    pub subfolder: String,
    pub archive: Option<Archive>,
    pub checksum: Option<Checksum>,
    /// What a lone file is called; empty if the URL names none.
    pub name: String,
    /// Those of its getter.
    pub options: Texts,
}

impl Source {
    pub fn parse(text: &str, options: &Texts) -> Result<Self, BadSource> {
        let artifact::Source { getter, url, raw_path, raw_query, subdir, archive, checksum, name, options } =
            artifact::Source::parse(text, options)?;
        let url = Url { path: raw_path, query: raw_query, ..Url::parse(url.as_str()).ok_or(BadSource::NoUrl)? };
        let checksum = checksum.and_then(|checksum| match checksum {
            artifact::Checksum::Sum(sum) => Some(Checksum::Sum(sum)),
            artifact::Checksum::ListedAt(url) => Url::parse(url.as_str()).map(Checksum::ListedAt),
        });
        Ok(Self { getter, url, subfolder: subdir, archive, checksum, name, options })
    }
}

impl Url {
    pub fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.split('#').next()?.split_once("://")?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (user, host) = authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
        let escape = |text| utf8_percent_encode(text, UNSENDABLE).to_string();
        (!scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+')).then(|| Self {
            scheme: scheme.to_ascii_lowercase(),
            user: user.map(unescape),
            host: host.to_ascii_lowercase(),
            path: escape(path),
            query: escape(query),
        })
    }

    pub fn file_name(&self) -> String {
        unescape(self.path.rsplit('/').next().unwrap_or_default())
    }
}
