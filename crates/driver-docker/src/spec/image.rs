//! The part of a task's `config` that says which image it needs, and how to get it.

use std::path::PathBuf;
use std::time::Duration;

use drover_driver::{PrefetchRequest, Redactor};
use drover_model::job::{DockerConfig, RegistryAuth};

use super::error::SpecError;
use super::fill;
use crate::image::ImageName;

/// The keys of a `config` that a pull depends on.
const PULL_KEYS: [&str; 5] = ["image", "auth", "auth_soft_fail", "force_pull", "image_pull_timeout"];

pub(crate) struct ImageSpec {
    pub name: ImageName,
    /// The name as the job writes it.
    pub written: String,
    /// The file to load the image from, in place of a pull.
    pub archive: Option<PathBuf>,
    pub auth: Option<RegistryAuth>,
    pub auth_soft_fail: bool,
    pub force_pull: bool,
    pub pull_timeout: Option<Duration>,
    /// The namespace of the task's job.
    pub namespace: String,
    /// Whether that may use the node's own credentials and network.
    pub is_trusted: bool,
}

impl ImageSpec {
    /// For an image that is pulled. `config` is filled in.
    pub(super) fn new(
        config: &DockerConfig,
        redactor: &Redactor,
        namespace: &str,
        is_trusted: bool,
    ) -> Result<Self, SpecError> {
        Ok(Self {
            name: ImageName::parse(&config.image)
                .ok_or_else(|| SpecError::ImageName { image: config.image.clone() })?,
            written: redactor.as_written(&config.image),
            archive: None,
            auth: config.auth.clone(),
            auth_soft_fail: config.auth_soft_fail,
            force_pull: config.force_pull,
            pull_timeout: config.image_pull_timeout.map(|timeout| timeout.0),
            namespace: namespace.to_owned(),
            is_trusted,
        })
    }

    /// `None` if the image or its credentials are known only once the task's hooks have run. What is filled in is added
    /// to the request's redactor.
    pub(crate) fn to_prefetch(request: &mut PrefetchRequest) -> Option<Self> {
        if request.config.written().get("load").is_some_and(|archive| !archive.is_null()) {
            return None;
        }
        let settings = fill::fill_keys(&request.config, &mut request.redactor, |key| PULL_KEYS.contains(&key)).ok()?;
        if settings.values().any(|value| value.to_string().contains("${")) {
            return None;
        }
        Self::new(&DockerConfig::read(&settings).ok()?, &request.redactor, &request.namespace, request.is_trusted).ok()
    }
}
