//! Lets a container join a network namespace that Docker did not make.
//!
//! Docker can only put a container into the namespace that another container's process is in. So the task gets a pause
//! container, whose process moves itself into the group's namespace, gives up its one capability, and sleeps.
//!
//! That process is drover itself. Its image is empty, and the program and its libraries are mounted into it, so nothing
//! is pulled or compiled.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bollard::models::{ContainerCreateBody, HostConfig, HostConfigLogConfig, Mount, MountType};
use drover_fs::blocking;
use rustix::thread::{CapabilitySet, CapabilitySets, LinkNameSpaceType};
use tokio::sync::OnceCell;

/// The argument of `drover docker-helper` that calls [`run`].
pub(crate) const ACTION: &str = "pause";
// Where the pause container finds its program and the namespace.
const PROGRAM: &str = "/drover";
const NAMESPACE: &str = "/net";

/// The work of the pause container's process. It returns only if it cannot join the namespace.
pub(crate) fn run() -> io::Result<std::convert::Infallible> {
    // Both calls hold for one thread, and this process has no other.
    rustix::thread::move_into_link_name_space(File::open(NAMESPACE)?.as_fd(), Some(LinkNameSpaceType::Network))?;
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    // The driver waits for this line before it starts the task's container.
    writeln!(io::stdout())?;
    loop {
        std::thread::park();
    }
}

/// A file that is mounted into a pause container.
#[derive(Debug)]
pub(crate) struct ProgramFile {
    source: PathBuf,
    target: PathBuf,
}

/// A copy of the running program and its libraries, made when the first pause container needs it.
///
/// The originals will not do: an upgrade may have removed them, and Docker does not see them if the agent runs in a
/// container of its own.
pub(crate) struct PauseProgram {
    dir: PathBuf,
    files: OnceCell<Vec<ProgramFile>>,
}

impl PauseProgram {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, files: OnceCell::new() }
    }

    pub(crate) async fn files(&self) -> io::Result<&[ProgramFile]> {
        let dir = self.dir.clone();
        Ok(self.files.get_or_try_init(|| blocking(move || copy_program(&dir))).await?)
    }
}

fn copy_program(dir: &Path) -> io::Result<Vec<ProgramFile>> {
    // Remove an earlier agent's copies, and do not write over them: its pause containers may still run from them.
    drover_fs::remove(dir)?;
    fs::create_dir_all(dir)?;
    let program = (PathBuf::from("/proc/self/exe"), PathBuf::from(PROGRAM));
    let libraries = loaded_libraries().into_iter().map(|path| (path.clone(), path));
    let copy = |(number, (original, target)): (usize, (PathBuf, PathBuf))| {
        let source = dir.join(format!("{number}-{}", target.file_name().unwrap_or_default().display()));
        fs::copy(original, &source)?;
        Ok(ProgramFile { source, target })
    };
    std::iter::once(program).chain(libraries).enumerate().map(copy).collect()
}

/// The shared libraries of this process and its dynamic loader, by the paths under which they were loaded.
fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _size: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, whose name is a C string, and the pointer that it was given below.
        let (name, paths) = unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *paths.cast::<Vec<PathBuf>>()) };
        paths.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }

    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `visit` takes its last argument for this type, and `paths` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut paths).cast()) };
    // The first object is the program itself. The kernel's vDSO has a name, but is no file.
    paths.into_iter().skip(1).filter(|path| path.is_absolute() && path.is_file()).collect()
}

fn read_only_bind(source: &Path, target: &Path) -> Mount {
    Mount {
        typ: Some(MountType::BIND),
        source: Some(source.display().to_string()),
        target: Some(target.display().to_string()),
        read_only: Some(true),
        ..Mount::default()
    }
}

/// The request for a task's pause container. It takes from `task` the settings that Docker reads only from the
/// container that owns a network.
pub(crate) fn split_request(
    task: &mut ContainerCreateBody,
    image: String,
    namespace: &Path,
    files: &[ProgramFile],
) -> ContainerCreateBody {
    let mut mounts: Vec<_> = files.iter().map(|file| read_only_bind(&file.source, &file.target)).collect();
    mounts.push(Mount { read_only: None, ..read_only_bind(namespace, NAMESPACE.as_ref()) });
    // The empty image has no cache to tell the loader where the libraries are.
    let library_dirs: BTreeSet<_> = files.iter().filter_map(|file| file.target.parent()?.to_str()).collect();
    let task_host = task.host_config.get_or_insert_default();
    let host_config = HostConfig {
        network_mode: Some("none".into()),
        cap_drop: Some(vec!["ALL".into()]),
        cap_add: Some(vec!["CAP_SYS_ADMIN".into()]),
        userns_mode: Some("host".into()),
        init: Some(false),
        security_opt: Some(vec!["label=disable".into(), "no-new-privileges".into()]),
        log_config: Some(HostConfigLogConfig { typ: Some("json-file".into()), config: None }),
        mounts: Some(mounts),
        dns: task_host.dns.take(),
        dns_search: task_host.dns_search.take(),
        dns_options: task_host.dns_options.take(),
        extra_hosts: task_host.extra_hosts.take(),
        ..HostConfig::default()
    };
    ContainerCreateBody {
        image: Some(image),
        entrypoint: Some([PROGRAM, crate::HELPER_COMMAND, ACTION].map(str::to_owned).into()),
        env: Some(vec![format!("LD_LIBRARY_PATH={}", Vec::from_iter(library_dirs).join(":"))]),
        labels: task.labels.clone(),
        hostname: task.hostname.take(),
        stop_signal: Some("SIGKILL".into()),
        host_config: Some(host_config),
        ..ContainerCreateBody::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_copy_leaves_the_files_of_running_pause_containers_as_they_are() {
        use std::os::unix::fs::MetadataExt;

        let dir = tempfile::tempdir().unwrap();
        let first = copy_program(dir.path()).unwrap();
        assert_eq!(first[0].target, Path::new(PROGRAM));
        let in_use = File::open(&first[0].source).unwrap();
        let second = copy_program(dir.path()).unwrap();
        assert_ne!(in_use.metadata().unwrap().ino(), second[0].source.metadata().unwrap().ino());
    }
}
