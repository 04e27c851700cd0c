//! Wakes those who follow a file or a directory. They share one inotify instance, since a user may have only 128.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use drover_protocol::call::CallError;
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{OnceCell, watch};

/// The inotify instance is made when something is first followed.
#[derive(Default)]
pub(super) struct FileWatcher(OnceCell<Arc<Inotify>>);

struct Inotify {
    fd: AsyncFd<OwnedFd>,
    /// By watch descriptor, which is the same for all who follow one file.
    watches: Mutex<HashMap<i32, Watch>>,
}

#[derive(Default)]
struct Watch {
    wake: watch::Sender<()>,
    followers: usize,
}

/// The changes to one file, or to anything in one directory.
pub(super) struct FileChanges {
    inotify: Arc<Inotify>,
    descriptor: i32,
    woken: watch::Receiver<()>,
}

impl FileWatcher {
    pub(super) async fn follow(&self, path: &Path) -> Result<FileChanges, CallError> {
        let inotify = self.0.get_or_try_init(async || Inotify::start()).await;
        let changes = inotify.and_then(|inotify| inotify.follow(path));
        changes.map_err(|error| CallError::Failed(format!("cannot follow it (see fs.inotify limits): {error}")))
    }
}

impl Inotify {
    fn start() -> io::Result<Arc<Self>> {
        let fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as its holder keeps it.
        let fd = unsafe { AsyncFd::register(fd) }?;
        let inotify = Arc::new(Self { fd, watches: Mutex::default() });
        let reader = inotify.clone();
        tokio::spawn(async move {
            while reader.fd.async_io(Interest::READABLE, |fd| reader.wake_followers(fd)).await.is_ok() {}
        });
        Ok(inotify)
    }

    fn follow(self: &Arc<Self>, path: &Path) -> io::Result<FileChanges> {
        // Locked first, so that the last follower of the same file cannot remove the watch in between.
        let mut watches = self.watches.lock();
        let descriptor =
            inotify::add_watch(&self.fd, path, WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::ATTRIB)?;
        let watch = watches.entry(descriptor).or_default();
        watch.followers += 1;
        Ok(FileChanges { inotify: self.clone(), descriptor, woken: watch.wake.subscribe() })
    }

    /// Reads one buffer of events.
    fn wake_followers(&self, fd: &OwnedFd) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(fd, &mut buffer);
        let watches = self.watches.lock();
        loop {
            let event = events.next()?;
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                for watch in watches.values() {
                    watch.wake.send_replace(());
                }
            } else if let Some(watch) = watches.get(&event.wd()) {
                watch.wake.send_replace(());
            }
            if events.is_buffer_empty() {
                return Ok(());
            }
        }
    }
}

impl FileChanges {
    /// Waits, unless there has been a change since the last call.
    pub(super) async fn next(&mut self) {
        self.woken.changed().await.ok();
    }
}

impl Drop for FileChanges {
    fn drop(&mut self) {
        let mut watches = self.inotify.watches.lock();
        let Some(watch) = watches.get_mut(&self.descriptor) else { return };
        watch.followers -= 1;
        if watch.followers == 0 {
            watches.remove(&self.descriptor);
            // The kernel has removed it already if the file is gone.
            inotify::remove_watch(&self.inotify.fd, self.descriptor).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn each_follower_hears_of_its_own_directory_until_it_leaves() {
        let watcher = FileWatcher::default();
        let busy = tempfile::tempdir().unwrap();
        let quiet = tempfile::tempdir().unwrap();
        let follow = async |directory: &tempfile::TempDir| watcher.follow(directory.path()).await.unwrap();
        let leaver = follow(&busy).await;
        let mut stayer = follow(&busy).await;
        let mut other = follow(&quiet).await;
        drop(leaver);

        std::fs::write(busy.path().join("log"), "news").unwrap();
        stayer.next().await;
        assert_eq!(other.next().now_or_never(), None);

        drop((stayer, other));
        assert!(watcher.0.get().unwrap().watches.lock().is_empty());
    }
}
