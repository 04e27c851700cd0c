//! Where an artifact comes from, in the spellings of go-getter.

use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use url::Url;

use crate::job::Texts;

/// Characters that people leave unescaped in a URL, and that a request line cannot hold.
const UNSENDABLE: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`').add(b'^').add(b'{').add(b'}').add(b'|').add(b'\\');
const COMMON_OPTIONS: [&str; 3] = ["archive", "checksum", "filename"];
const GIT_OPTIONS: [&str; 3] = ["ref", "depth", "sshkey"];
const S3_OPTIONS: [&str; 5] = ["aws_access_key_id", "aws_access_key_secret", "aws_access_token", "region", "version"];
const GIT_HOSTS: [&str; 3] = ["github.com/", "gitlab.com/", "bitbucket.org/"];

/// What a node allows one artifact.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limits {
    pub http_time: Duration,
    pub s3_time: Duration,
    pub git_time: Duration,
    pub download_bytes: u64,
    pub unpacked_bytes: u64,
    pub files: u64,
}

impl Default for Limits {
    fn default() -> Self {
        const TIMEOUT: Duration = Duration::from_mins(30);
        const BYTES: u64 = 100_000_000_000;
        Self {
            http_time: TIMEOUT,
            s3_time: TIMEOUT,
            git_time: TIMEOUT,
            download_bytes: BYTES,
            unpacked_bytes: BYTES,
            files: 100_000,
        }
    }
}

/// Why a source cannot be used. No message quotes the source, which may hold credentials.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadSource {
    #[error("drover fetches artifacts by HTTP(S), S3 and git, and not {0}")]
    Unsupported(&'static str),
    #[error("`source` must be a URL, such as https://HOST/FILE, s3::https://HOST/BUCKET/KEY or git::https://HOST/REPO")]
    NoUrl,
    #[error("an artifact of this kind has no option {0:?}")]
    UnknownOption(String),
    #[error("`checksum` must be md5, sha1, sha256 or sha512, a colon and the whole sum in hexadecimal; or file:URL")]
    Checksum,
    #[error("`archive` must be false, zip, or one of tar, gz, bz2, xz and zst, as in tar.gz")]
    Archive,
    #[error("`filename` must be one name, with no folder")]
    Filename,
    #[error("the folder after `//` cannot have `..` in it")]
    Subfolder,
    #[error("a git repository takes no `checksum`, `archive` or `filename`: pin it with `ref`")]
    NotAFile,
}

/// The protocol that fetches an artifact.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Getter {
    Http,
    S3,
    Git,
}

/// How a download is unpacked.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Archive {
    Zip,
    Tar(Option<Compression>),
    /// One compressed file.
    Compressed(Compression),
}

/// The compression of a download.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Compression {
    Gzip,
    Bzip2,
    Xz,
    Zstd,
}

/// File extensions. The first match wins, so `tar.gz` must come before `gz`.
const ARCHIVES: [(&str, Archive); 14] = [
    ("zip", Archive::Zip),
    ("tar", Archive::Tar(None)),
    ("tar.gz", Archive::Tar(Some(Compression::Gzip))),
    ("tgz", Archive::Tar(Some(Compression::Gzip))),
    ("tar.bz2", Archive::Tar(Some(Compression::Bzip2))),
    ("tbz2", Archive::Tar(Some(Compression::Bzip2))),
    ("tar.xz", Archive::Tar(Some(Compression::Xz))),
    ("txz", Archive::Tar(Some(Compression::Xz))),
    ("tar.zst", Archive::Tar(Some(Compression::Zstd))),
    ("tzst", Archive::Tar(Some(Compression::Zstd))),
    ("gz", Archive::Compressed(Compression::Gzip)),
    ("bz2", Archive::Compressed(Compression::Bzip2)),
    ("xz", Archive::Compressed(Compression::Xz)),
    ("zst", Archive::Compressed(Compression::Zstd)),
];

/// The `checksum` option. Not `Debug`, since the URL may hold credentials.
#[derive(Clone, PartialEq)]
pub enum Checksum {
    Sum(Sum),
    /// The address of a list such as `sha256sum` prints.
    ListedAt(Url),
}

/// The digest that a download must have.
#[derive(Debug, Clone, PartialEq)]
pub struct Sum {
    pub hash: Hash,
    /// In lower case.
    pub hex: String,
}

/// The hash function of a checksum.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Hash {
    Md5,
    Sha1,
    Sha256,
    Sha512,
}

/// An artifact's `source` and `options`, parsed. Not `Debug`, since they may hold credentials.
#[derive(Clone)]
pub struct Source {
    pub getter: Getter,
    /// The address, with its user and password but without the `//subdir` and go-getter's options. It has a host, and
    /// its scheme is `http` or `https`, or for git also `ssh` or `git`.
    pub url: Url,
    /// The escaped path as it was written. `url` has its `.` and `..` resolved, which an S3 key or a path on an SSH
    /// server must keep.
    pub raw_path: String,
    /// The escaped query as it was written, less go-getter's options. `url` has each `'` escaped, which breaks a
    /// signature over the URL's text.
    pub raw_query: String,
    /// The part of an archive or repository that is wanted; empty for all of it.
    pub subdir: String,
    pub archive: Option<Archive>,
    pub checksum: Option<Checksum>,
    /// The name to save a single file under; empty if the URL names none.
    pub name: String,
    /// The getter's own options, such as `ref` or `region`.
    pub options: Texts,
}

impl Source {
    /// Parses `text`. An entry of `options` overrides one of the same name in the URL's query.
    pub fn parse(text: &str, options: &Texts) -> Result<Self, BadSource> {
        let (getter, address) = detect(text.trim())?;
        let (raw_path, subdir) = address.path.split_once("//").unwrap_or((&address.path, ""));
        let subdir = unescape(subdir.trim_matches('/'));
        if subdir.split('/').any(|part| part == "..") {
            return Err(BadSource::Subfolder);
        }
        let (mut options, raw_query) = split_options(getter, &address.query, options)?;
        let [archive, checksum, filename] =
            COMMON_OPTIONS.map(|name| options.remove(name).filter(|value| !value.is_empty()));
        let archive = match archive.as_deref() {
            Some("false" | "0") => None,
            Some("true" | "1") | None if getter == Getter::Git => None,
            Some("true" | "1") | None => find_archive(|extension| raw_path.ends_with(&format!(".{extension}"))),
            Some(named) => Some(find_archive(|extension| extension == named).ok_or(BadSource::Archive)?),
        };
        let has_file_options = archive.is_some() || checksum.is_some() || filename.is_some();
        if getter == Getter::Git && has_file_options {
            return Err(BadSource::NotAFile);
        }
        let name = filename.unwrap_or_else(|| default_name(raw_path, archive));
        if name.contains('/') || matches!(&*name, "." | "..") {
            return Err(BadSource::Filename);
        }
        let checksum = checksum.as_deref().map(Checksum::parse).transpose()?;
        let url = address.url(raw_path, &raw_query).ok_or(BadSource::NoUrl)?;
        Ok(Self { getter, url, raw_path: raw_path.to_owned(), raw_query, subdir, archive, checksum, name, options })
    }
}

fn find_archive(matches: impl Fn(&str) -> bool) -> Option<Archive> {
    ARCHIVES.iter().find(|(extension, _)| matches(extension)).map(|&(_, archive)| archive)
}

/// The last segment of an escaped path, unescaped.
pub fn file_name(path: &str) -> String {
    unescape(path.rsplit('/').next().unwrap_or_default())
}

fn default_name(path: &str, archive: Option<Archive>) -> String {
    let name = file_name(path);
    match (archive, name.rsplit_once('.')) {
        (Some(Archive::Compressed(_)), Some((stem, _))) => stem.to_owned(),
        _ => name,
    }
}

/// Separates go-getter's options from the query that a web server is to see, which stays as written since it may be
/// signed.
fn split_options(getter: Getter, query: &str, given: &Texts) -> Result<(Texts, String), BadSource> {
    let getter_options: &[&str] = match getter {
        Getter::Http => &[],
        Getter::S3 => &S3_OPTIONS,
        Getter::Git => &GIT_OPTIONS,
    };
    let written = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        (unescape(name), unescape(value), pair.to_owned())
    });
    let added = given.iter().map(|(name, value)| {
        (name.clone(), value.clone(), form_urlencoded::Serializer::new(String::new()).append_pair(name, value).finish())
    });
    let mut options = Texts::new();
    let mut kept = Vec::new();
    for (name, value, pair) in written.filter(|(name, ..)| !given.contains_key(name)).chain(added) {
        if COMMON_OPTIONS.contains(&&*name) || getter_options.contains(&&*name) {
            options.insert(name, value);
        } else if getter == Getter::Http {
            kept.push(pair);
        } else {
            return Err(BadSource::UnknownOption(name));
        }
    }
    Ok((options, kept.join("&")))
}

/// A URL cut into the parts that go-getter's syntax rewrites. This comes before [`Url`] sees it, because `Url` would
/// resolve a `..` in the subdirectory against the path, and read `\` as `/`.
struct Address {
    scheme: String,
    authority: String,
    path: String,
    query: String,
}

impl Address {
    fn split(text: &str) -> Option<Self> {
        let (scheme, rest) = text.split('#').next()?.split_once("://")?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let escape = |text| utf8_percent_encode(text, UNSENDABLE).to_string();
        let is_scheme = !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
        is_scheme.then(|| Self {
            scheme: scheme.to_ascii_lowercase(),
            authority: escape(authority),
            path: escape(path),
            query: escape(query),
        })
    }

    /// The host, with its port if it has one.
    fn host(&self) -> &str {
        self.authority.rsplit('@').next().unwrap_or_default()
    }

    fn url(&self, path: &str, query: &str) -> Option<Url> {
        // `Url` would take the first segment of the path for a missing host.
        if self.host().is_empty() {
            return None;
        }
        let mut url = Url::parse(&format!("{}://{}{path}", self.scheme, self.authority)).ok()?;
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        // `ssh` would take a host that starts with a dash for an option.
        (!url.host_str()?.starts_with('-')).then_some(url)
    }
}

/// Strips a `getter::` prefix, expands shorthands, and chooses the getter.
fn detect(text: &str) -> Result<(Getter, Address), BadSource> {
    let prefixed = text.split_once("::").filter(|(getter, _)| getter.chars().all(|c| c.is_ascii_alphanumeric()));
    let (forced, text) = prefixed.map_or((None, text), |(getter, rest)| (Some(getter), rest));
    let (implied, mut address) = match Address::split(text) {
        Some(address) => (address.scheme.clone(), address),
        None => expand_shorthand(text).ok_or(BadSource::NoUrl)?,
    };
    if address.scheme == "s3" {
        address.scheme = "https".into();
        if !address.host().contains(['.', ':']) {
            address.authority += ".s3.amazonaws.com";
        }
    }
    let getter = match (forced.unwrap_or(&implied), &*address.scheme) {
        ("hg", _) => return Err(BadSource::Unsupported("Mercurial")),
        ("gcs" | "gs", _) => return Err(BadSource::Unsupported("Google Cloud Storage's own API")),
        ("file", _) | (_, "file") => return Err(BadSource::Unsupported("from the node's own files")),
        ("http" | "https", "http" | "https") => Getter::Http,
        ("s3", "http" | "https") => Getter::S3,
        ("git" | "ssh", "http" | "https" | "ssh" | "git") => Getter::Git,
        _ => return Err(BadSource::Unsupported("this protocol")),
    };
    Ok((getter, address))
}

/// Expands a source with no scheme: git's scp-like `user@host:path`, a host of S3, or a well-known git host. Also
/// returns the getter that it implies.
fn expand_shorthand(text: &str) -> Option<(String, Address)> {
    let head = text.split('/').next()?;
    if head.contains('@') && head.contains(':') {
        let (host, path) = text.split_once(':')?;
        return Some(("git".into(), Address::split(&format!("ssh://{host}/{}", path.trim_start_matches('/')))?));
    }
    let mut address = Address::split(&format!("https://{text}"))?;
    if head.ends_with(".amazonaws.com") {
        return Some(("s3".into(), address));
    }
    GIT_HOSTS.iter().find(|host| text.starts_with(*host))?;
    if !address.path.contains(".git//") {
        let mut segments = address.path.splitn(4, '/').skip(1);
        let owner = segments.next()?;
        let repository = segments.next()?.trim_end_matches(".git");
        let subdir = segments.next().unwrap_or_default();
        address.path = format!("/{owner}/{repository}.git//{subdir}");
    }
    Some(("git".into(), address))
}

/// Decodes percent escapes. Bytes that are not UTF-8 are replaced.
pub fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

impl Checksum {
    fn parse(text: &str) -> Result<Self, BadSource> {
        let sum = |hex, hash| Sum::parse(hex).filter(|sum| sum.hash == hash).map(Self::Sum);
        let checksum = match text.trim().split_once(':') {
            None => Sum::parse(text.trim()).map(Self::Sum),
            Some(("md5", hex)) => sum(hex, Hash::Md5),
            Some(("sha1", hex)) => sum(hex, Hash::Sha1),
            Some(("sha256", hex)) => sum(hex, Hash::Sha256),
            Some(("sha512", hex)) => sum(hex, Hash::Sha512),
            Some(("file", url)) => {
                Address::split(url).and_then(|list| list.url(&list.path, &list.query)).map(Self::ListedAt)
            }
            Some(_) => None,
        };
        checksum.ok_or(BadSource::Checksum)
    }
}

impl Sum {
    /// Parses a digest in hexadecimal, whose length says which hash made it.
    pub fn parse(hex: &str) -> Option<Self> {
        let kinds = [(32, Hash::Md5), (40, Hash::Sha1), (64, Hash::Sha256), (128, Hash::Sha512)];
        let (_, hash) = kinds.into_iter().find(|&(digits, _)| digits == hex.len())?;
        hex.chars().all(|c| c.is_ascii_hexdigit()).then(|| Self { hash, hex: hex.to_ascii_lowercase() })
    }
}

/// A source as it was written, less its user, password and query.
pub fn without_credentials(written: &str) -> String {
    let (scheme, rest) = written.split_at(written.find("://").map_or(0, |at| at + "://".len()));
    // A password may hold any character unescaped, so drop all before the last `@`, and all after the first `?`.
    let start = rest.rfind('@').map_or(0, |at| at + 1);
    let end = rest.find('?').unwrap_or(rest.len());
    format!("{scheme}{}", rest.get(start..end).unwrap_or("..."))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Source, BadSource> {
        Source::parse(text, &Texts::new())
    }

    #[test]
    fn each_spelling_finds_its_getter() {
        for (text, expected) in [
            (" https://a.test/x y?b=%2f&archive=false&raw\n", "Http https://a.test/x%20y?b=%2f&raw"),
            ("github.com/oak/elm/docs?ref=v1", "Git https://github.com/oak/elm.git docs"),
            ("git::git@a.test:oak/elm.git//docs", "Git ssh://git@a.test/oak/elm.git docs"),
            ("s3::http://a.test:9000/bucket/key?region=x", "S3 http://a.test:9000/bucket/key"),
            ("s3://Bucket/key", "S3 https://bucket.s3.amazonaws.com/key"),
            ("bucket.s3-eu-west-1.amazonaws.com/key", "S3 https://bucket.s3-eu-west-1.amazonaws.com/key"),
        ] {
            let Source { getter, url, subdir, .. } = parse(text).unwrap();
            assert_eq!(format!("{getter:?} {url} {subdir}").trim(), expected);
        }
        for text in ["hg::https://a.test/x", "git::file:///srv/x", "ftp://a.test/x", "ftp://${host}:${port}/x"] {
            assert!(matches!(parse(text), Err(BadSource::Unsupported(_))), "{text}");
        }
        assert_eq!(parse("https://a.test/x?checksum=sha256:abc").err(), Some(BadSource::Checksum));
    }

    #[test]
    fn what_a_url_normalises_is_kept_as_written() {
        let source = parse("https://me:p\\@w@a.test/a/../b\\c?name=it's&sig=a%2Bb").unwrap();
        assert_eq!(source.raw_path, "/a/../b%5Cc");
        assert_eq!(source.raw_query, "name=it's&sig=a%2Bb");
        assert_eq!(source.url.host_str(), Some("a.test"));
        assert_eq!(source.url.password().map(unescape).as_deref(), Some("p\\@w"));
        assert_eq!(parse("https://a.test/x.zip//a/../b").err(), Some(BadSource::Subfolder));
    }

    #[test]
    fn a_source_needs_a_well_formed_host() {
        for text in ["https:///a.test/x", "https:a.test/x", "git::ssh://-oProxyCommand=x/y", "http://a.test:x/"] {
            assert_eq!(parse(text).err(), Some(BadSource::NoUrl), "{text}");
        }
    }

    #[test]
    fn a_source_is_shown_without_what_may_be_a_credential() {
        assert_eq!(without_credentials("git::https://me:p/w@a.test/x?sshkey=k"), "git::https://a.test/x");
        assert_eq!(without_credentials("https://me:p?w@a.test/x"), "https://...");
    }
}
