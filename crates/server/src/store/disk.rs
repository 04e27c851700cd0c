//! The file operations that a server needs, as a trait so that the simulation can replace them.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use rustix::io::Errno;

/// Space that is held back, so that accepted writes can be finished when the disk fills.
const RESERVE_BYTES: u64 = 8 << 20;
const RESERVE_FILE: &str = "reserve";
/// Running out of file descriptors is not a disk failure, so the operation is retried for a minute.
const DESCRIPTOR_RETRY: Duration = Duration::from_millis(50);
const DESCRIPTOR_TRIES: u32 = 1200;

pub(crate) type Done<T = ()> = BoxFuture<'static, io::Result<T>>;

/// A directory of files. Every operation is durable once it has succeeded.
pub trait Disk: Send + Sync {
    fn read(&self, file: &'static str) -> Done<Option<Bytes>>;
    /// Replaces the file atomically: after a crash it is either the old or the new one.
    fn replace(&self, file: &'static str, bytes: Bytes) -> Done;
    /// Writes at `offset`, the end of the file. After a crash any part of `bytes` may be there.
    fn append(&self, file: &'static str, offset: u64, bytes: Bytes) -> Done;
    /// Truncates the file to `length` bytes, and syncs it.
    fn cut(&self, file: &'static str, length: u64) -> Done;
    fn remove(&self, file: &'static str) -> Done;
    /// Allocates the reserve of disk space, or frees it.
    fn reserve(&self, held: bool) -> Done;
}

/// A real directory, readable only by its owner.
pub struct DiskDir(Arc<Path>);

impl DiskDir {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        path.parent().map_or(Ok(()), sync_dir)?;
        Ok(Self(path.into()))
    }

    fn run<T: Send + 'static>(
        &self,
        file: &'static str,
        work: impl Fn(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> Done<T> {
        let dir = self.0.clone();
        let done = tokio::task::spawn_blocking(move || {
            let path = dir.join(file);
            let mut done = work(&dir, &path);
            for _ in 0..DESCRIPTOR_TRIES {
                if !done.as_ref().is_err_and(lacks_descriptor) {
                    break;
                }
                std::thread::sleep(DESCRIPTOR_RETRY);
                done = work(&dir, &path);
            }
            done.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
        });
        Box::pin(async { done.await? })
    }
}

impl Disk for DiskDir {
    fn read(&self, file: &'static str) -> Done<Option<Bytes>> {
        self.run(file, |_, path| unless_absent(fs::read(path).map(Bytes::from)))
    }

    fn replace(&self, file: &'static str, bytes: Bytes) -> Done {
        self.run(file, move |dir, path| {
            let temporary = path.with_extension("new");
            let written = create(&temporary).and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()));
            if written.is_err() {
                unless_absent(fs::remove_file(&temporary))?;
            }
            written?;
            fs::rename(temporary, path)?;
            sync_dir(dir)
        })
    }

    fn append(&self, file: &'static str, offset: u64, bytes: Bytes) -> Done {
        self.run(file, move |_, path| {
            let file = OpenOptions::new().write(true).open(path)?;
            file.write_all_at(&bytes, offset)?;
            file.sync_data()
        })
    }

    fn cut(&self, file: &'static str, length: u64) -> Done {
        self.run(file, move |_, path| {
            let file = OpenOptions::new().write(true).open(path)?;
            file.set_len(length)?;
            file.sync_data()
        })
    }

    fn remove(&self, file: &'static str) -> Done {
        self.run(file, |dir, path| unless_absent(fs::remove_file(path)).and_then(|_| sync_dir(dir)))
    }

    fn reserve(&self, held: bool) -> Done {
        self.run(RESERVE_FILE, move |_, path| {
            let file = create(path)?;
            match held.then(|| rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, RESERVE_BYTES)) {
                None | Some(Ok(()) | Err(Errno::OPNOTSUPP)) => Ok(()),
                Some(Err(error)) => file.set_len(0).and(Err(error.into())),
            }
        })
    }
}

pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

fn lacks_descriptor(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
