//! The checks of `drover doctor` that look at an agent's machine and settings.

mod machine;
mod settings;

use std::path::{Path, PathBuf};

use drover_doctor::Finding;

const DEFAULT_CONFIG_DIR: &str = "/etc/drover.d";

pub(super) fn check_machine(config: &[PathBuf]) -> Vec<Finding> {
    let mut config = config.to_vec();
    if config.is_empty() && Path::new(DEFAULT_CONFIG_DIR).read_dir().is_ok() {
        config.push(DEFAULT_CONFIG_DIR.into());
    }
    let (settings, mut findings) = settings::check(&config);
    findings.extend(machine::check(settings.as_ref()));
    findings
}
