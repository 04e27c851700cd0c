//! Where an artifact comes from, in the spellings of go-getter.

use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::Texts;

/// What people leave unescaped in a URL, and a request line cannot hold.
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
        let (time, bytes) = (Duration::from_mins(30), 100_000_000_000);
        Self {
            http_time: time,
            s3_time: time,
            git_time: time,
            download_bytes: bytes,
            unpacked_bytes: bytes,
            files: 100_000,
        }
    }
}

/// It quotes nothing of the source, which may hold credentials.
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

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Getter {
    Http,
    S3,
    Git,
}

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

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Archive {
    Zip,
    Tar(Option<Compression>),
    /// One file.
    Compressed(Compression),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Compression {
    Gzip,
    Bzip2,
    Xz,
    Zstd,
}

/// A longer ending comes before any that it ends in.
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

#[derive(Clone, PartialEq)]
pub enum Checksum {
    Sum(Sum),
    /// A list such as `sha256sum` prints.
    ListedAt(Url),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Sum {
    pub hash: Hash,
    /// In lower case.
    pub hex: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Hash {
    Md5,
    Sha1,
    Sha256,
    Sha512,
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
        let (getter, mut url) = detect(text.trim())?;
        let mut subfolder = String::new();
        if let Some((path, rest)) = url.path.split_once("//") {
            (subfolder, url.path) = (unescape(rest.trim_matches('/')), path.to_owned());
        }
        if subfolder.split('/').any(|part| part == "..") {
            return Err(BadSource::Subfolder);
        }
        let mut options = gather(getter, &mut url, options)?;
        let [archive, checksum, filename] = COMMON_OPTIONS.map(|name| options.remove(name).filter(|it| !it.is_empty()));
        let archive = match archive.as_deref() {
            Some("false" | "0") => None,
            Some("true" | "1") | None if getter == Getter::Git => None,
            Some("true" | "1") | None => archive_by(|ending| url.path.ends_with(&format!(".{ending}"))),
            Some(named) => Some(archive_by(|ending| ending == named).ok_or(BadSource::Archive)?),
        };
        if getter == Getter::Git && (archive.is_some() || checksum.is_some() || filename.is_some()) {
            return Err(BadSource::NotAFile);
        }
        let name = match (filename, archive, url.file_name()) {
            (Some(name), ..) => name,
            (None, Some(Archive::Compressed(_)), own) => own.rsplit_once('.').map_or(&*own, |(stem, _)| stem).into(),
            (None, _, own) => own,
        };
        if name.contains('/') || matches!(&*name, "." | "..") {
            return Err(BadSource::Filename);
        }
        let checksum = checksum.as_deref().map(Checksum::parse).transpose()?;
        Ok(Self { getter, url, subfolder, archive, checksum, name, options })
    }
}

fn archive_by(fits: impl Fn(&str) -> bool) -> Option<Archive> {
    ARCHIVES.iter().find(|(ending, _)| fits(ending)).map(|&(_, archive)| archive)
}

/// Takes the options out of the query. What a web server is to see stays there as written, since it may be signed.
fn gather(getter: Getter, url: &mut Url, given: &Texts) -> Result<Texts, BadSource> {
    let own: &[&str] = match getter {
        Getter::Http => &[],
        Getter::S3 => &S3_OPTIONS,
        Getter::Git => &GIT_OPTIONS,
    };
    let written = url.query.split('&').filter(|pair| !pair.is_empty()).map(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        (unescape(name), unescape(value), pair.to_owned())
    });
    let added = given.iter().map(|(name, value)| {
        (name.clone(), value.clone(), form_urlencoded::Serializer::new(String::new()).append_pair(name, value).finish())
    });
    let (mut options, mut query) = (Texts::new(), Vec::new());
    for (name, value, pair) in written.filter(|(name, ..)| !given.contains_key(name)).chain(added) {
        match getter {
            _ if COMMON_OPTIONS.contains(&&*name) || own.contains(&&*name) => drop(options.insert(name, value)),
            Getter::Http => query.push(pair),
            _ => return Err(BadSource::UnknownOption(name)),
        }
    }
    url.query = query.join("&");
    Ok(options)
}

fn detect(text: &str) -> Result<(Getter, Url), BadSource> {
    let forced = text.split_once("::").filter(|(getter, _)| getter.chars().all(|c| c.is_ascii_alphanumeric()));
    let (forced, text) = forced.map_or((None, text), |(getter, rest)| (Some(getter), rest));
    let (mut url, guess) = match Url::parse(text) {
        Some(url) => (url.clone(), url.scheme),
        None => shorthand(text).ok_or(BadSource::NoUrl)?,
    };
    if url.scheme == "s3" {
        url.scheme = "https".into();
        if !url.host.contains(['.', ':']) {
            url.host += ".s3.amazonaws.com";
        }
    }
    let getter = match (forced.unwrap_or(&guess), &*url.scheme) {
        ("hg", _) => return Err(BadSource::Unsupported("Mercurial")),
        ("gcs" | "gs", _) => return Err(BadSource::Unsupported("Google Cloud Storage's own API")),
        ("file", _) | (_, "file") => return Err(BadSource::Unsupported("from the node's own files")),
        ("http" | "https", "http" | "https") => Getter::Http,
        ("s3", "http" | "https") => Getter::S3,
        ("git" | "ssh", "http" | "https" | "ssh" | "git") => Getter::Git,
        _ => return Err(BadSource::Unsupported("this protocol")),
    };
    if url.host.is_empty() || url.host.starts_with('-') { Err(BadSource::NoUrl) } else { Ok((getter, url)) }
}

/// A source with no scheme, and the getter that it implies.
fn shorthand(text: &str) -> Option<(Url, String)> {
    let head = text.split('/').next()?;
    if head.contains('@') && head.contains(':') {
        let (host, path) = text.split_once(':')?;
        return Some((Url::parse(&format!("ssh://{host}/{}", path.trim_start_matches('/')))?, "git".into()));
    }
    let mut url = Url::parse(&format!("https://{text}"))?;
    if head.ends_with(".amazonaws.com") {
        return Some((url, "s3".into()));
    }
    GIT_HOSTS.iter().find(|host| text.starts_with(*host))?;
    if !url.path.contains("//") || !url.path.contains(".git//") {
        let mut parts = url.path.splitn(4, '/').skip(1);
        let (owner, name, inner) = (parts.next()?, parts.next()?, parts.next().unwrap_or_default());
        url.path = format!("/{owner}/{}.git//{inner}", name.trim_end_matches(".git"));
    }
    Some((url, "git".into()))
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
            Some(("file", url)) => Url::parse(url).map(Self::ListedAt),
            Some(_) => None,
        };
        checksum.ok_or(BadSource::Checksum)
    }
}

impl Sum {
    /// Its length tells its kind.
    pub fn parse(hex: &str) -> Option<Self> {
        let kinds = [(32, Hash::Md5), (40, Hash::Sha1), (64, Hash::Sha256), (128, Hash::Sha512)];
        let (_, hash) = kinds.into_iter().find(|&(digits, _)| digits == hex.len())?;
        hex.chars().all(|c| c.is_ascii_hexdigit()).then(|| Self { hash, hex: hex.to_ascii_lowercase() })
    }
}

/// A source as it is written, less its user, password and query.
pub fn without_credentials(written: &str) -> String {
    let (scheme, rest) = written.split_at(written.find("://").map_or(0, |at| at + "://".len()));
    // A password may hold any character unescaped, so all before the last `@` goes, and all after the first `?`.
    let (start, end) = (rest.rfind('@').map_or(0, |at| at + 1), rest.find('?').unwrap_or(rest.len()));
    format!("{scheme}{}", rest.get(start..end).unwrap_or("..."))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String, BadSource> {
        let Source { getter, url, subfolder, .. } = Source::parse(text, &Texts::new())?;
        Ok(format!("{getter:?} {}://{}{} {} {subfolder}", url.scheme, url.host, url.path, url.query).trim().into())
    }

    #[test]
    fn each_spelling_finds_its_getter() {
        for (text, expected) in [
            (" https://a.test/x y?b=%2f&archive=false&raw\n", "Http https://a.test/x%20y b=%2f&raw"),
            ("github.com/oak/elm/docs?ref=v1", "Git https://github.com/oak/elm.git  docs"),
            ("git::git@a.test:oak/elm.git//docs", "Git ssh://a.test/oak/elm.git  docs"),
            ("s3::http://a.test:9000/bucket/key?region=x", "S3 http://a.test:9000/bucket/key"),
            ("bucket.s3-eu-west-1.amazonaws.com/key", "S3 https://bucket.s3-eu-west-1.amazonaws.com/key"),
        ] {
            assert_eq!(read(text).as_deref(), Ok(expected));
        }
        for text in ["hg::https://a.test/x", "git::file:///srv/x", "ftp://a.test/x"] {
            assert!(matches!(read(text), Err(BadSource::Unsupported(_))), "{text}");
        }
        assert_eq!(read("https://a.test/x?checksum=sha256:abc"), Err(BadSource::Checksum));
    }

    #[test]
    fn a_source_is_shown_without_what_may_be_a_credential() {
        assert_eq!(without_credentials("git::https://me:p/w@a.test/x?sshkey=k"), "git::https://a.test/x");
        assert_eq!(without_credentials("https://me:p?w@a.test/x"), "https://...");
    }
}
