//! Why an artifact cannot be fetched.

use std::io;

use drover_http::StatusCode;
use drover_model::job::Nanos;

use crate::NoKeys;

/// Each text follows "the artifact X cannot be fetched: ", so "it" is the artifact.
#[derive(Debug, thiserror::Error)]
pub enum ArtifactError {
    #[error("it took over {limit}, the node's `{setting}`")]
    TimedOut { limit: Nanos, setting: &'static str },
    /// The disk has failed, or the files break a limit or lead out of their directory.
    #[error(transparent)]
    Files(#[from] io::Error),
    #[error("it is too big for `secrets/`, whose size `resources {{ secrets }}` sets")]
    TooBigForSecrets,
    #[error("it is an empty archive")]
    EmptyArchive,
    #[error("`mode` is file, but it is not one file")]
    NotOneFile,
    #[error("what follows `//` does not name exactly one of its folders")]
    NoSubdir,

    #[error("its checksum is {actual}, not {expected}")]
    ChecksumMismatch { actual: String, expected: String },
    #[error("it is a folder, which has no `checksum`")]
    ChecksumOfDir,
    #[error("its list of checksums: {0}")]
    ChecksumList(Box<Self>),
    #[error("its list of checksums has none for it")]
    ChecksumNotListed,

    #[error("over HTTP, only an archive can be a folder: remove `mode`")]
    DirOverHttp,
    #[error("its URL is not well formed")]
    BadUrl,
    #[error("the header {0:?} cannot be sent")]
    BadHeader(String),
    #[error("its host cannot be found: {0}")]
    HostNotFound(drover_http::Error),
    /// The node will not connect there.
    #[error(transparent)]
    NotAllowed(drover_http::Error),
    #[error("its server cannot be reached: {0}")]
    Unreachable(drover_http::Error),
    #[error("its server does not answer")]
    NoAnswer,
    #[error(transparent)]
    Exchange(drover_http::Error),
    #[error("the server answers {0}")]
    Status(StatusCode),
    #[error("it is redirected over {0} times")]
    TooManyRedirects(usize),
    #[error("it is redirected to a less safe protocol")]
    UnsafeRedirect,
    #[error("it is over {bytes_max} bytes, {limit}")]
    TooLarge { bytes_max: u64, limit: &'static str },
    #[error("the download broke off")]
    Truncated,

    #[error("give both `aws_access_key_id` and `aws_access_key_secret`, or neither")]
    HalfOfKeys,
    #[error("the server answers {}: {reason}", StatusCode::FORBIDDEN)]
    Unsigned { reason: NoKeys },
    #[error("the server answers {status}: is the bucket in the region {region}?")]
    WrongRegion { status: StatusCode, region: String },
    #[error("the bucket's listing is not well-formed XML")]
    BadListing,

    #[error("`depth` must be a number")]
    BadDepth,
    #[error("`ref` cannot start with a dash")]
    BadRef,
    #[error("`sshkey` must be in base64")]
    BadSshKey,
    #[error("a submodule has no usable URL, or there are over {0}")]
    BadSubmodule(usize),
    #[error("this node cannot run git: {0}")]
    NoGit(io::Error),
    #[error("git says: {0}")]
    Git(String),
}

impl ArtifactError {
    /// Whether another attempt may fare better.
    pub fn is_retryable(&self) -> bool {
        match self {
            // A list that is not text may be an error page.
            Self::ChecksumList(cause) => cause.is_retryable() || matches!(**cause, Self::Files(_)),
            Self::TimedOut { .. }
            | Self::ChecksumMismatch { .. }
            | Self::HostNotFound(_)
            | Self::Unreachable(_)
            | Self::NoAnswer
            | Self::Exchange(_)
            | Self::Status(_)
            | Self::Truncated
            | Self::Unsigned { .. }
            | Self::WrongRegion { .. }
            | Self::BadListing
            | Self::Git(_) => true,
            _ => false,
        }
    }
}

impl From<drover_http::Error> for ArtifactError {
    fn from(error: drover_http::Error) -> Self {
        use drover_http::Error;
        match error {
            Error::Resolve(_) => Self::HostNotFound(error),
            Error::BadHost | Error::TlsConfig(_) | Error::CloudMetadata | Error::Forbidden(_) => {
                Self::NotAllowed(error)
            }
            Error::Connect(_) | Error::Proxy { .. } => Self::Unreachable(error),
            Error::ConnectTimeout | Error::Timeout => Self::NoAnswer,
            Error::Exchange(_) => Self::Exchange(error),
        }
    }
}
